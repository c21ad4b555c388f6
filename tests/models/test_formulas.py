"""Models against their published sizes, and against their formulas written out plainly."""

import pytest
import torch
from torch.nn import functional

from milbench.components import built_in
from milbench.models import Bag, Model
from milbench.models.abmil import ABMIL
from milbench.models.dsmil import DSMIL
from milbench.models.max import MaxPool

SIZES = [
    ("mean", {}, (1_026, 2_050, 3_845)),
    ("max", {}, (1_026, 2_050, 3_845)),
    ("max", {"pool": "instance"}, (263_682, 525_826, 396_293)),
    ("abmil", {}, (321_759, 577_759, 451_262)),
    ("abmil", {"gated": True}, (385_887, 641_887, 515_390)),
    ("dsmil", {}, (85_252, 153_860, 137_994)),
    ("dsmil", {"query": "linear"}, (68_740, 137_348, 121_482)),
    ("dsmil", {"query": "linear", "value": "linear"}, (331_396, 1_186_948, 712_074)),
]


@pytest.mark.parametrize(("name", "options", "sizes"), SIZES)
def test_parameter_counts(name, options, sizes):
    for shape, size in zip([(512, 2), (1024, 2), (768, 5)], sizes, strict=True):
        model = built_in(Model)[name](*shape, **options)
        assert sum(weight.numel() for weight in model.parameters()) == size


def plain_dsmil(model, x, target, w):
    instance_logits, critical = model.instance(x).max(0)
    q = model.query(x)
    attention = (q @ q[critical].T / 128**0.5).softmax(0)
    logits = model.head((attention.T @ model.value(x)).flatten())
    bce = functional.binary_cross_entropy_with_logits
    loss = w * bce(instance_logits, target) + (1 - w) * bce(logits, target)
    p = w * instance_logits.sigmoid() + (1 - w) * logits.sigmoid()
    return logits, attention[:, logits.argmax()], loss, p / p.sum()


@pytest.mark.parametrize("query", ["linear", "nonlinear"])
@pytest.mark.parametrize("value", ["identity", "linear"])
@pytest.mark.parametrize("w", [0.0, 0.5, 0.75])
@pytest.mark.parametrize(("tiles", "dtype"), [(50, torch.float64), (1500, torch.float32)])
def test_dsmil_matches_its_formulas_in_values_and_gradients(query, value, w, tiles, dtype):
    model = DSMIL(160, 3, query=query, value=value, instance_weight=w).to(dtype)
    x, target = 3 * torch.randn(tiles, 160, dtype=dtype), torch.tensor([0.7, 0.3, 0], dtype=dtype)
    output = model(Bag(x[None]))
    loss = model.loss(output, target[None])
    ours = output.logits[0], output.scores[0], loss[0], model.probabilities(output)[0]
    plain = plain_dsmil(model, x, target, w)
    torch.testing.assert_close(ours, plain)

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    torch.testing.assert_close(
        torch.autograd.grad(loss, weights), torch.autograd.grad(plain[2], weights)
    )


@pytest.mark.parametrize("tiles", [9, 1500])
def test_gated_abmil_matches_its_formulas_in_values_and_gradients(tiles):
    model = ABMIL(160, 2, gated=True)
    x = torch.randn(tiles, 160)
    h = (x @ model.embed.weight.T + model.embed.bias).relu()
    w, v, u = model.head.project.weight.split([2, 128, 128])
    w0, v0, u0 = model.head.project.bias.split([2, 128, 128])
    a = model.head.score((h @ v.T + v0).tanh() * (h @ u.T + u0).sigmoid()).softmax(0)
    logits = w @ (a * h).sum(0) + w0
    output = model(Bag(x[None]))
    torch.testing.assert_close((output.logits[0], output.scores[0]), (logits, a[:, 0]))
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(output.logits[0, 0], weights), torch.autograd.grad(logits[0], weights)
    )


def test_instance_max_takes_the_logits_of_the_most_positive_tile():
    model = MaxPool(8, 2, pool="instance").eval()
    x = torch.randn(30, 8)
    logits = model.head(x)
    expected = logits[logits.softmax(1)[:, 1].argmax()]
    torch.testing.assert_close(model(Bag(x[None])).logits[0], expected)
