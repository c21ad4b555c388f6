"""Ensembles, imbalance, heads, drawn regions and checkpoints."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from helpers import new_run, planted_part
from milbench.augment.mixup import InterMixUp, IntraMixUp
from milbench.augment.noise import Noise
from milbench.augment.psemix import PseMix
from milbench.augment.remix import ReMix
from milbench.components import built_in
from milbench.models import Bag, Model, logistic
from milbench.models.abmil import ABMIL
from milbench.models.chowder import Chowder
from milbench.models.clam import MultiBranchCLAM, SingleBranchCLAM
from milbench.models.max import MaxPool
from milbench.models.mean import MeanPool
from milbench.models.tile_vote import TileVote
from milbench.training import checkpoints, ensemble, tumour
from milbench.training.data import Part
from milbench.training.loop import train
from milbench.training.predictor import Predictor

SMALL = partial(ABMIL, gated=True, width=16, attention_width=8, dropout=0.3)
TEST = planted_part(20, seed=99)


def trained(model, part=None, **settings):
    train([run := new_run(model, part or planted_part(12), **{"epochs": 2, "lr": 0.01} | settings)])
    assert run.failure is None
    return run


def drawn(part):
    slides = [
        slide._replace(tumour=(torch.arange(slide.tiles) < 3).float()) if target[1] else slide
        for slide, target in zip(part.slides, part.targets, strict=True)
    ]
    return Part(slides, part.targets)


@pytest.mark.parametrize("hidden", [0, 128])
@pytest.mark.parametrize("tiles", [1, 7, 300])
def test_chowder_and_its_gradient_follow_the_formula(hidden, tiles):
    model, x = Chowder(16, 3, hidden=hidden).double(), torch.randn(tiles, 16).double()
    scores = model.scorer(model.hidden(x).sigmoid() if hidden else x).T
    ends = [scores.sort(descending=down).values[:, :10] for down in (True, False)]
    ends = torch.cat([functional.pad(end, (0, 10 - end.shape[1])) for end in ends], 1)
    expected = model.head[2](model.head[1](model.head[0](ends).sigmoid()).sigmoid()).T
    found = model(Bag(x[None])).logits
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y[0, 1], list(model.parameters())) for y in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("seed", range(4))
def test_chowders_tile_scores_point_at_the_signal_whichever_way_its_mlp_runs(seed):
    run = trained(partial(Chowder, hidden=0, extremes=2), planted_part(40), epochs=8, seed=seed)
    scores = run.predict(TEST.slides[1::2]).scores
    assert np.mean([roc_auc_score(np.arange(len(s)) < 3, s) for s in scores]) > 0.9


@pytest.mark.parametrize("room", [1, 2**28], ids=["in groups", "at once"])
@pytest.mark.parametrize(
    "model", [SMALL, partial(Chowder, dropout=0.3), built_in(Model)["dsmil"], MaxPool, TileVote]
)
def test_a_member_trains_as_it_would_alone(monkeypatch, model, room):
    monkeypatch.setitem(ensemble.ROOM, "cpu", room)
    settings = {"batch_size": 3, "class_weights": True, "lr": 0.002}
    members = trained(model, members=3, **settings).predict(TEST.slides).members
    alone = trained(model, **settings).predict(TEST.slides).members
    torch.testing.assert_close(members[:, :1], alone, atol=1e-4, rtol=0)
    assert (members[:, 1] - members[:, 2]).abs().max() > 1e-4


def uninformative(shares):
    slide = planted_part(1).slides[0]
    labels = torch.repeat_interleave(torch.tensor(shares))
    return Part([slide] * len(labels), torch.eye(len(shares))[labels])


@pytest.mark.parametrize(
    ("switches", "rare"),
    [
        ({}, 0.2),
        ({"class_weights": True}, 0.5),
        ({"balanced_sampling": True}, 0.5),
        ({"class_weights": True, "balanced_sampling": True}, 0.8),
    ],
)
def test_each_switch_moves_the_prior_as_the_formula_says(switches, rare):
    part = uninformative([80, 20])
    run = trained(MeanPool, part, epochs=12, batch_size=20, schedule="cosine", lr=0.1, **switches)
    assert run.predict(part.slides[:1]).probabilities[0, 1] == pytest.approx(rare, abs=0.08)


def test_a_sigmoid_head_scores_each_class_on_its_own():
    model, target = trained(MeanPool, head="sigmoid").model, torch.tensor([[0.3, 0.7]])
    output = model(Bag(TEST.slides[0].features[None]))
    expected = functional.binary_cross_entropy(model.probabilities(output), target)
    torch.testing.assert_close(model.loss(output, target)[0], expected)


def test_the_tile_regression_matches_scikit_learn():
    labels = torch.arange(300) % 7 // 3
    tiles = 5 * torch.randn(300, 6) + 3 * labels[:, None] * torch.randn(6) + 9
    logistic.fit_logistic(layer := torch.nn.Linear(6, 3), tiles, torch.eye(3)[labels])
    scaled = (tiles - tiles.mean(0)) / tiles.std(0, correction=0)
    theirs = LogisticRegression(C=1 / (300 * logistic.PENALTY), class_weight="balanced", tol=1e-8)
    expected = theirs.fit(scaled, labels).predict_proba(scaled)
    np.testing.assert_allclose(layer(tiles).softmax(1).detach(), expected, atol=5e-3)


def test_the_second_round_relabels_tiles_at_the_two_limits():
    model, logits = TileVote(4, 2), torch.randn(4, 3)
    first = torch.tensor([0.9, 0.61, 0.45, 0.2])
    losses = -logits.log_softmax(1)
    expected = [losses[[0, 1, 3], [0, 0, 2]].mean(), losses[[0, 3], [2, 1]].mean()]
    found = model._costs(logits, torch.stack([first, 1 - first], 1))
    torch.testing.assert_close(found, torch.stack(expected))


def test_a_slides_confidence_comes_from_a_classifier_that_did_not_see_it():
    part = planted_part(12)
    before = new_run(TileVote, part, standardize=False).model
    part.slides[5].features.mul_(-3)
    after = new_run(TileVote, part, standardize=False).model
    pairs = zip(before.first_round, after.first_round, strict=True)
    unchanged = [fold for fold, (a, b) in enumerate(pairs) if torch.equal(a.weight, b.weight)]
    assert unchanged == [after.notes(5, None)]


@pytest.mark.parametrize("choice", [{"select_top": 3}, {"select_above": 0.5}])
def test_the_tile_classifier_finds_tumour_on_slides_without_regions(choice):
    run = trained(MeanPool, drawn(planted_part(12)), members=2, **choice)
    model = ensemble.assemble(MeanPool, 12, 2, run.settings)
    found = Predictor.from_weights(model, 12, run.weights()).predict(TEST.slides)
    torch.testing.assert_close(found, run.predict(TEST.slides), equal_nan=True)
    chosen = [scores.isfinite().nonzero()[:, 0].tolist() for scores in found.scores]
    assert chosen[1::2] == [[0, 1, 2]] * 10
    assert all(chosen[::2])


def test_bags_of_other_hold_no_tumour_and_have_the_sizes_of_real_ones():
    part = drawn(planted_part(40))
    bags = tumour.bags_without_tumour(part, np.random.default_rng(0))
    assert len(bags) == 20
    assert all(bag.rows.min() >= 3 for bag in bags)
    assert {bag.tiles for bag in bags} <= {slide.tiles for slide in part.slides}


@pytest.mark.parametrize("model", [SMALL, SingleBranchCLAM])
def test_other_is_learned_from_tiles_outside_the_regions(model):
    def subtypes(count, seed):
        slides = planted_part(3 * count, seed, classes=3).slides
        marked = [s._replace(tumour=(torch.arange(s.tiles) < 3).float()) for s in slides]
        return [marked[label::3] for label in range(3)]

    _, first, second = subtypes(8, 0)
    part = Part(first + second, torch.eye(2).repeat_interleave(8, 0))
    run = trained(
        model, part, other_from="non_tumour", epochs=8, lr=0.01 if model is SMALL else 1e-3
    )
    for bags, answer in zip(subtypes(6, 1), (2, 0, 1), strict=True):
        assert (run.predict(bags).probabilities.argmax(1) == answer).float().mean() > 0.8


def test_clam_counts_every_tile_of_an_other_bag_as_other():
    model, tiles, attention = MultiBranchCLAM(4, 3, k=2), torch.randn(9, 512), torch.rand(3, 9)
    model.has_other = True
    logits = model.instance_heads(tiles).view(9, 3, 2)

    def cost(head, end, label):
        rows = attention[head].topk(2, largest=end == "top").indices
        return functional.cross_entropy(logits[rows, head], torch.full((2,), label))

    real = [((cost(c, "top", 1) + cost(c, "low", 0)) / 2 + cost(2, "top", 0)) / 2 for c in (0, 1)]
    other = (cost(2, "top", 1) + cost(2, "low", 1)) / 2
    torch.testing.assert_close(
        model._instance_losses(tiles, attention, None), torch.stack([*real, other])
    )


@pytest.mark.parametrize(
    ("model", "augmentation", "count", "settings"),
    [
        (SMALL, partial(InterMixUp, pairs="any"), 6, {"patience": 1, "lr": 0.05}),
        (partial(MaxPool, pool="instance"), Noise, 1, {"max_tiles": 5}),
        (partial(Chowder, dropout=0.2), IntraMixUp, 1, {"members": 2, "optimizer": "sgd"}),
        (MeanPool, ReMix, 1, {"balanced_sampling": True}),
        (TileVote, PseMix, 1, {}),
    ],
)
def test_a_run_goes_on_from_its_checkpoint(
    tmp_path, monkeypatch, model, augmentation, count, settings
):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    epochs = []

    def outcome(folder, stop=None):
        def watch(run):
            epochs.append(len(run.history["val_loss"]))
            if epochs[-1] == stop:
                raise KeyboardInterrupt

        parts = planted_part(8), planted_part(4, seed=1)
        runs = [
            new_run(model, *parts, augmentation(), s, epochs=5, **settings) for s in range(count)
        ]
        for run in runs:
            run.after_validation = watch
        train(runs, checkpoints=folder)
        return [(run.history, run.kept_scores, run.predict(TEST.slides)) for run in runs]

    expected = outcome(None)
    with pytest.raises(KeyboardInterrupt):
        outcome(tmp_path, stop=4)
    epochs.clear()
    torch.testing.assert_close(outcome(tmp_path), expected, atol=0, rtol=0)
    assert min(epochs) == 4


def test_a_checkpoint_serves_only_the_runs_that_wrote_it(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    runs = [new_run(MeanPool, planted_part(4), seed=seed, epochs=2) for seed in (0, 1, 1)]
    for run, folder in zip(runs, (tmp_path, tmp_path, None), strict=True):
        train([run], checkpoints=folder)
    assert runs[0].history != runs[1].history == runs[2].history
