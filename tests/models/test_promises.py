"""What every model promises."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load, save
from sklearn.metrics import roc_auc_score

from helpers import grid_coords, new_run, planted_part
from milbench.augment import Augmentation
from milbench.augment.balancing import Balancing
from milbench.augment.chain import Chain
from milbench.augment.gan import Gan
from milbench.augment.generated import Generated
from milbench.augment.mixup import InterMixUp, IntraMixUp
from milbench.components import built_in
from milbench.models import Bag, BagByBag, Model, Output
from milbench.training.batches import Example, collate
from milbench.training.loop import train

MODELS = built_in(Model)
VARIANTS = [(name, {}) for name in MODELS] + [
    ("abmil", {"gated": True, "dropout": 0.25}),
    ("dsmil", {"query": "linear", "instance_weight": 0.0}),
    ("dsmil", {"query": "linear", "value": "linear"}),
    ("chowder", {"hidden": 0, "dropout": 0.2, "extremes": 3}),
    ("max", {"pool": "instance"}),
    ("dtfd", {"distil": "maxs"}),
    ("clam_mb", {"subtyping": True, "instance_loss": "svm", "size": "big"}),
]


@pytest.fixture(params=VARIANTS, ids=str)
def build(request):
    name, options = request.param
    return partial(MODELS[name], **options)


def example(tiles, width=16, classes=3):
    return Example(torch.randn(tiles, width), torch.rand(classes).softmax(0), grid_coords(tiles))


@torch.no_grad()
def test_padding_and_batch_mates_change_nothing(build):
    model = build(16, 3).eval()
    examples = [example(tiles) for tiles in (1, 3, 40, 17)]
    bag, targets = collate(examples)
    junk = torch.where(bag.mask[..., None], bag.features, 50 * torch.randn_like(bag.features))
    together = model(bag._replace(features=junk))
    for row, one in enumerate(examples):
        alone_bag, target = collate([one])
        alone = model(alone_bag)
        close = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4)
        close(together.logits[row], alone.logits[0])
        close(together.scores[row, : len(one.features)], alone.scores[0])
        close(model.probabilities(together)[row], model.probabilities(alone)[0])
        close(model.loss(together, targets)[row], model.loss(alone, target)[0])


@pytest.mark.parametrize("tiles", [1, 3, 20_000])
@torch.no_grad()
def test_any_size_gives_probabilities_and_a_score_per_tile(build, tiles):
    model = build(16, 3).eval()
    output = model(collate([example(tiles)])[0])
    assert output.scores.shape == (1, tiles)
    assert output.scores.isfinite().all()
    assert model.probabilities(output).min() >= 0
    assert model.probabilities(output).sum() == pytest.approx(1, abs=1e-5)


@torch.no_grad()
def test_a_soft_label_costs_the_mix_of_the_hard_ones(build):
    model = build(16, 3).eval()
    output = model(collate([example(30)])[0])
    soft = torch.tensor([[0.2, 0.5, 0.3]])
    hard = torch.cat([model.loss(output, target[None]) for target in torch.eye(3)])
    torch.testing.assert_close(model.loss(output, soft), soft @ hard)


@torch.no_grad()
def test_saved_weights_give_the_same_output(build):
    first, second = build(16, 3).eval(), build(16, 3).eval()
    second.load_state_dict(load(save(first.state_dict())))
    bag, _ = collate([example(30)])
    assert torch.equal(first(bag).logits, second(bag).logits)


@torch.no_grad()
def test_order_matters_only_to_models_that_say_so(build):
    model = build(16, 3).eval()
    bag, _ = collate([example(90)])
    order = torch.randperm(90)
    shuffled = model(Bag(bag.features[:, order], coords=bag.coords[:, order]))
    unchanged = torch.allclose(shuffled.scores, model(bag).scores[:, order], atol=1e-5, rtol=0)
    assert unchanged == ("order" not in model.needs)


@pytest.mark.parametrize("positive", [1, 0], ids=["normal, tumour", "cancer, normal"])
def test_learns_a_planted_signal_whatever_the_classes_are_called(build, positive):
    weights = sum(weight.numel() for weight in build(12, 2).parameters())
    epochs, lr = (8, 0.01) if weights < 30_000 else (4, 1e-3) if weights < 500_000 else (2, 2e-4)
    part, test = planted_part(40), planted_part(40, seed=1)
    part = replace(part, targets=part.targets[:, [1 - positive, positive]], positive=positive)
    train([run := new_run(build, part, epochs=epochs, lr=lr)])
    found = run.predict(test.slides).probabilities[:, positive]
    assert roc_auc_score(test.targets[:, 1], found) > 0.9


def test_a_batch_keeps_each_bags_noise():
    class Noisy(BagByBag):
        def unpadded(self, bag):
            return Output(bag.noise.sum(1), bag.noise[..., 0])

    examples = [example(tiles)._replace(noise=torch.rand(tiles, 2)) for tiles in (3, 7)]
    expected = torch.stack([each.noise.sum(0) for each in examples])
    torch.testing.assert_close(Noisy()(collate(examples)[0]).logits, expected)


AUGMENTATIONS = [
    kind for kind in built_in(Augmentation).values() if kind not in (Chain, Generated, Balancing)
] + [
    partial(Generated, gan=Gan(size=8, width=32, epochs=1)),
    partial(Balancing, versions=2),
    partial(IntraMixUp, pairing="spatial"),
    partial(InterMixUp, pairing="similar", pairs="any"),
]


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_trains_with_every_augmentation_that_the_plan_admits(model):
    part = planted_part(3, tiles=(5, 40))
    part.slides[0] = planted_part(1, tiles=(1, 2)).slides[0]
    before = [slide.features.clone() for slide in part.slides]
    for augmentation in (build() for build in AUGMENTATIONS):
        if not model.needs & augmentation.destroys:
            train([run := new_run(model, part, augmentation=augmentation, epochs=1, batch_size=3)])
            assert run.failure is None
            assert run.predict(part.slides[:1]).probabilities.isfinite().all()
    assert all(map(torch.equal, before, (slide.features for slide in part.slides), strict=False))


@pytest.mark.parametrize("tiles", [40, 255])
def test_gradients_in_float32_match_those_in_float64(build, tiles):
    """The two run on different kernels, and so check each other."""
    model, (bag, target) = build(16, 3).eval(), collate([example(tiles)])
    found = []
    for dtype in (torch.float32, torch.float64):
        model.to(dtype).zero_grad()
        model.loss(model(bag._replace(features=bag.features.to(dtype))), target).backward()
        found.append(
            [w.grad.to(torch.float32, copy=True) for w in model.parameters() if w.grad is not None]
        )
    torch.testing.assert_close(*found, atol=5e-4, rtol=1e-2)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_forms_an_ensemble_with_a_sigmoid_head_and_a_class_other(model):
    part = replace(planted_part(3), others=planted_part(1, seed=5).slides)
    settings = {"members": 2, "head": "sigmoid", "other_from": "external", "class_weights": True}
    train([run := new_run(model, part, planted_part(2), epochs=1, **settings)])
    found = run.predict(part.slides[:1])
    assert (run.failure, found.members.shape) == (None, (1, 2, 3))
    assert not torch.equal(*found.members[0])
    assert not torch.allclose(found.members.sum(2), torch.ones(1, 2))
