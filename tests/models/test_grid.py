import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from helpers import grid_coords, new_run
from milbench.grid import is_on_grid
from milbench.models import Bag
from milbench.models.abmil import ABMIL
from milbench.models.grid_attention import GridAttention, min_max_attention
from milbench.training.data import Part, Slide
from milbench.training.loop import train


def test_min_max_attention_worked_by_hand():
    # One window, with maximum 2 and minimum −1. The odd column is zeroed, but takes part.
    highest, lowest = min_max_attention(torch.tensor([[[1.0, 2, 9], [-1, 0, 9]]]))
    e = math.e
    torch.testing.assert_close(highest, torch.tensor([[1, e**2, 1], [1, 1, 1]]) / (5 + e**2))
    torch.testing.assert_close(lowest, torch.tensor([[1, 1, 1], [1 / e, 1, 1]]) / (5 + 1 / e))


def test_a_ragged_map_far_from_the_origin_matches_the_dense_formula():
    model, present = GridAttention(6, 3).eval(), torch.rand(5, 8) < 0.7
    present[[0, -1], [0, -1]] = True
    dense = torch.randn(6, 5, 8) * present
    response = model.convolve(dense)
    pooled = []
    for sign in (1, -1):
        kept, places = functional.max_pool2d(sign * response, 2, return_indices=True)
        attention = (
            (sign * functional.max_unpool2d(kept, places, 2, output_size=(5, 8)))
            .flatten(1)
            .softmax(1)
        )
        pooled.append((attention @ dense.flatten(1).T).relu())
    bag = Bag(dense[:, present].T[None], coords=(present.nonzero().flip(1) * 448 + 31_007)[None])
    torch.testing.assert_close(model(bag).logits[0], model.head(torch.cat(pooled).flatten()))


def test_what_counts_as_a_grid():
    coords, scattered = grid_coords(100), torch.randint(300, (100, 2))
    assert is_on_grid(coords[torch.rand(100) < 0.5] + 17)
    assert is_on_grid(coords[:1])
    assert not is_on_grid(scattered * 32)
    assert not is_on_grid(torch.cat([coords, coords + 5001]))  # each fragment has its own grid
    assert not is_on_grid(torch.cat([coords, coords[:1]]))


def arranged(count, seed):
    """Every map has nine marked tiles: in a block in one class, and scattered in the other."""
    rng, slides = np.random.default_rng(seed), []
    for index in range(count):
        side = rng.integers(7, 11)
        marked = np.zeros((side, side))
        marked[:3, :3] = 1
        marked = np.roll(marked, rng.integers(side - 2, size=2), (0, 1)).ravel()
        marked = marked if index % 2 else rng.permutation(marked)
        features = rng.normal(0, 0.3, (side**2, 8)) + marked[:, None] * np.arange(8) % 2
        slides.append(Slide("", torch.tensor(features, dtype=torch.float32), grid_coords(side**2)))
    return Part(slides, torch.eye(2)[torch.arange(count) % 2])


def test_only_the_grid_model_sees_arrangement():
    test, found = arranged(200, seed=1), {}
    for model in (GridAttention, ABMIL):
        train([run := new_run(model, arranged(100, seed=0), epochs=8, lr=1e-3)])
        found[model.name] = roc_auc_score(
            test.targets[:, 1], run.predict(test.slides).probabilities[:, 1]
        )
    print(found)
    assert found["grid_attention"] > 0.9
    assert found["abmil"] == pytest.approx(0.5, abs=0.12)
