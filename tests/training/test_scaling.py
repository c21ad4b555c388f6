import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from helpers import new_run
from milbench.models.mean import MeanPool
from milbench.training.data import Part, Slide, sums_of
from milbench.training.loop import train
from milbench.training.predictor import Predictor
from milbench.training.scaling import Scaler

RARE = {
    "once in training": lambda rng, slide: np.full((20, 1), 1e-4 * (slide == 0)),
    "never in training": lambda rng, slide: np.zeros((20, 1)),
    "rounding noise": lambda rng, slide: 1e-6 * rng.random((20, 1)),
    "nearly always -1": lambda rng, slide: np.full((20, 1), 1e-2 * (slide == 0) - 1),
}


@pytest.mark.parametrize("unit", [1, 1000])
@pytest.mark.parametrize("rare", RARE.values(), ids=RARE)
def test_a_feature_that_wakes_up_in_the_test_part_does_not_drown_the_signal(rare, unit):
    rng, labels, slides = np.random.default_rng(0), np.arange(80) % 2, []
    for slide, label in enumerate(labels):
        signal = rng.normal(label * (np.arange(8) < 4), 1, (20, 8))
        bag = unit * np.c_[signal, rare(rng, slide) + (slide >= 40) * rng.normal()]
        slides.append(Slide(str(slide), torch.tensor(bag, dtype=torch.float32)))
    train(
        [run := new_run(MeanPool, Part(slides[:40], torch.eye(2)[labels[:40]]), epochs=5, lr=0.01)]
    )
    stored = Predictor.from_weights(MeanPool(9, 2), 9, run.weights())
    assert roc_auc_score(labels[40:], stored.predict(slides[40:]).probabilities[:, 1]) > 0.95


@given(exponents=st.lists(st.integers(-6, 6), min_size=1, max_size=6))
def test_the_units_of_ordinary_features_do_not_matter(exponents):
    bags = torch.rand(8, 30, len(exponents), generator=torch.Generator().manual_seed(0))
    scaled = bags * 10.0 ** torch.tensor(exponents)
    scaler = Scaler.fit(sums_of([Slide("", bag) for bag in scaled]))
    expected = (bags - bags.mean((0, 1))) / bags.std((0, 1), correction=0)
    torch.testing.assert_close(scaler(scaled), expected, atol=1e-3, rtol=0)
