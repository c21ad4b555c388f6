from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

from helpers import grid_coords
from milbench.augment import Augmentation, Draws, neighbours
from milbench.augment.base import Unchanged
from milbench.augment.chain import Chain
from milbench.augment.mixup import InterMixUp, IntraMixUp
from milbench.augment.noise import Noise
from milbench.augment.psemix import PseMix
from milbench.augment.remix import ReMix
from milbench.augment.sampling import RandomSampling, SelectiveSampling
from milbench.components import Component, built_in
from milbench.training.data import CappedBags, Part, Slide


def outputs(augmentation, bags, labels, times=1, seed=0):
    """What an augmentation makes of the first bag."""
    slides = [Slide("", bag, grid_coords(len(bag))) for bag in bags]
    training, draws = CappedBags(Part(slides, torch.eye(2)[labels]), None, Draws(0)), Draws(seed)
    augmentation.fit(training)
    return [augmentation(training[0], draws) for _ in range(times)]


@given(st.lists(st.integers(1, 40), min_size=2, max_size=2), st.integers(0, 99))
def test_every_augmentation_keeps_its_promises(sizes, seed):
    bags = [torch.randn(size, 5) for size in sizes]
    for kind in (
        kind
        for kind in built_in(Augmentation).values()
        if kind.name not in ("chain", "generated", "balancing")
    ):
        (first,), (again,) = (outputs(kind(), bags, [0, 1], seed=seed) for _ in range(2))
        assert torch.equal(first.features, again.features)
        assert first.features.isfinite().all()
        assert len(first.features) > 0
        assert first.target.sum() == pytest.approx(1)
        assert (first.coords is None) == ("coordinates" in kind.destroys)


def test_sampling_keeps_distinct_tiles_in_order_with_their_coordinates():
    bag = grid_coords(100).float()
    (fixed,) = outputs(RandomSampling(keep=0.3), [bag], [0])
    assert len(fixed.features) == len(fixed.features.unique(dim=0)) == 30
    assert torch.equal(fixed.features, fixed.coords.float())
    assert (fixed.coords[:, 1].diff() >= 0).all()
    sizes = torch.tensor(
        [len(s.features) for s in outputs(SelectiveSampling(keep=0.3), [bag], [0], 500)]
    )
    assert (sizes.min(), sizes.float().mean(), sizes.max()) == pytest.approx((30, 65, 100), abs=2.5)


def test_noise_follows_each_features_spread_over_the_training_part():
    bags = [torch.zeros(20_000, 2), torch.tensor([[2.0, 20.0]]).repeat(20_000, 1)]
    (noisy,) = outputs(Noise(sigma=0.2), bags, [0, 1])
    assert noisy.features.std(0) == pytest.approx([0.2, 2], rel=0.02)


def test_nearest_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(neighbours, "DISTANCES_AT_ONCE", 500)
    points, others = torch.randn(60, 4), torch.randn(30, 4)
    assert (
        neighbours.nearest(points, 5).numpy() == NearestNeighbors().fit(points).kneighbors()[1]
    ).all()
    expected = NearestNeighbors().fit(others).kneighbors(points)[1]
    assert (neighbours.nearest(points, 5, others).numpy() == expected).all()


def test_guided_pairing_keeps_rare_tiles_that_random_pairing_washes_out():
    bag = torch.eye(2)[[1] * 10 + [0] * 390] + 0.01 * torch.randn(400, 2)
    for kind, options in ((IntraMixUp, {}), (InterMixUp, {"pairs": "any"})):
        pure = [
            sum(
                (s.features[:, 1] > 0.95).sum()
                for s in outputs(kind(pairing=p, **options), [bag] * 2, [0, 1], 20)
            )
            / 20
            for p in ("random", "similar")
        ]
        assert pure[0] < 2 < pure[1] == 10


@pytest.mark.parametrize("kind", [IntraMixUp, InterMixUp])
def test_spatial_pairing_stays_near_and_a_dominant_tile_nearer(kind):
    places = grid_coords(100).float()

    def furthest(**options):
        mixed = outputs(kind(pairing="spatial", neighbours=2, **options), [places], [0], 30)
        return max((sample.features - places).norm(dim=1).max() for sample in mixed)

    assert 100 < furthest(dominant=True) <= 128 < furthest() <= 256


def test_psemix_deals_kinds_of_tile_evenly_and_weighs_the_label_by_them():
    own = torch.tensor([[5.0, 0, 1]] * 90 + [[-1.0, 5, 1]] * 30)
    mixed = outputs(PseMix(), [own, own * torch.tensor([1, 1, 0])], [0, 1], 1000)
    for sample in mixed:
        assert (sample.features[:, 1] == 5).float().mean() == 0.25
        assert sample.features[:, 2].mean() == pytest.approx(sample.target[0].item(), abs=1e-5)
    # Half of the partners are the bag itself, and at m = 0 or 30 one side gives nothing.
    joined = sum(0 < sample.target[0] < 1 for sample in mixed) / 1000
    assert joined == pytest.approx(0.4 / 2 * 29 / 31, abs=0.04)


def test_remix_mixes_centroids_with_a_classmates_nearest():
    spread = torch.randn(4000, 2) @ torch.tensor([[1.0, 0.5], [0.0, 0.2]])
    bags = [torch.zeros(5, 2), spread - spread.mean(0) + 10, torch.full((5, 2), -99.0)]

    def mixed(mode):
        found = outputs(
            ReMix(mode=mode, centroids=1, rate=1), bags, [0, 0, 1], 1500 if mode == "covary" else 50
        )
        return torch.stack([s.features for s in found if s.features.any()])

    assert torch.allclose(mixed("replace"), torch.tensor([[10.0, 10]]))
    assert torch.allclose(mixed("append"), torch.tensor([[0.0, 0], [10, 10]]))
    assert 0 < mixed("interpolate")[:, 1].min() < 2 < 8 < mixed("interpolate").max() < 10
    torch.testing.assert_close(mixed("covary")[:, 1].T.cov(), spread.T.cov() / 3, rtol=0.2, atol=0)
    assert mixed("joint").shape[1] == 4

    clumps = torch.tensor([[0.0, 0], [9, 9]]).repeat(50, 1) + 0.1 * torch.randn(100, 2)
    (reduced,) = outputs(ReMix(centroids=2, rate=0), [clumps], [0])
    assert sorted(reduced.features[:, 0].tolist()) == pytest.approx([0, 9], abs=0.1)


def test_a_chain_applies_its_steps_in_turn():
    steps = [Component.of(RandomSampling), Component.of(Noise)]
    bag = torch.arange(40.0)[:, None]
    (result,) = outputs(Chain(steps=[*steps, steps[0]]), [bag], [0])
    assert len(result.features) == 10
    assert (result.features != result.features.round()).all()


def test_a_chain_follows_the_epochs_of_its_steps():
    def times(factor):
        return lambda sample, _: sample._replace(features=factor * sample.features)

    class Uneven(Augmentation):
        def epoch(self, bags, draws):
            return [(0, times(2)), (0, times(3)), (2, times(5))]

    chain = Chain(steps=[SimpleNamespace(build=Uneven), Component.of(Unchanged)] * 2)
    bags = CappedBags(Part([Slide("", torch.ones(1, 1))] * 3, torch.eye(3)), None, Draws(0))
    epoch = chain.epoch(bags, draws := Draws(0))
    found = [(index, change(bags[index], draws).features.item()) for index, change in epoch]
    assert found == [(0, 4), (0, 6), (0, 6), (0, 9), (2, 25)]
