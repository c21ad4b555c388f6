import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from milbench.training.classification import Scored


@given(st.integers(2, 5), st.integers(0, 30), st.integers(0, 999))
def test_metrics_match_scikit_learn_ties_included(classes, extra, seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=extra)]
    p = rng.dirichlet(np.ones(classes), 6)[rng.integers(6, size=len(labels))]
    called, binary = p.argmax(1), classes == 2
    ours = Scored(labels, p, "abcde"[:classes], 0 if binary else None).metrics()
    one_hot = np.eye(classes)[labels][:, : 1 if binary else None]
    expected = {
        "accuracy": sk.accuracy_score(labels, called),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, called),
        "macro_f1": sk.f1_score(labels, called, average="macro"),
        "auc": sk.roc_auc_score(labels, p[:, 1] if binary else p, multi_class="ovr"),
        "sensitivity": sk.recall_score(labels, called, pos_label=0) if binary else None,
        "specificity": sk.recall_score(labels, called, pos_label=1) if binary else None,
        "average_precision": sk.average_precision_score(one_hot, p[:, : 1 if binary else None]),
        "log_loss": sk.log_loss(labels, p),
        "f1_b": sk.f1_score(labels, called, average=None)[1],
    }
    assert {name: ours.get(name) for name in expected} == pytest.approx(expected)


def test_an_absent_class_leaves_metrics_undefined():
    scores = Scored(np.array([1, 1]), np.array([[0.2, 0.8], [0.6, 0.4]]), "ab", 1).metrics()
    assert (scores["accuracy"], scores["sensitivity"]) == (0.5, 0.5)
    assert {scores[m] for m in ("auc", "balanced_accuracy", "macro_f1", "specificity")} == {None}


def test_calibration_error_worked_by_hand():
    p = np.array([0.95, 0.95, 0.35, 0.38])
    scored = Scored(np.array([1, 0, 0, 0]), np.c_[1 - p, p], "ab", 1)
    # The top bin is 95% sure and half right; the other is 63.5% sure and all right.
    assert scored.metrics()["calibration_error"] == pytest.approx((0.45 + 0.365) / 2)


@given(st.integers(2, 4), st.integers(0, 999))
def test_a_weight_counts_like_copies_of_the_case(classes, seed):
    rng = np.random.default_rng(seed)
    labels, p = np.arange(12) % classes, rng.dirichlet(np.ones(classes), 12)
    weights, rest = rng.integers(3, size=12), ("abcd"[:classes], 1 if classes == 2 else None)
    copies = Scored(labels.repeat(weights), p.repeat(weights, 0), *rest)
    assert Scored(labels, p, *rest, weights[None]).metrics() == pytest.approx(copies.metrics())


def test_a_patient_gets_the_mean_of_their_slides():
    p = np.array([0.9, 0.4, 0.4, 0.2])
    slides = Scored(np.array([1, 1, 1, 0]), np.c_[1 - p, p], "ab", 1)
    assert slides.metrics()["accuracy"] == 0.5
    assert slides.by_patient(np.array(["x", "x", "x", "y"])).metrics()["accuracy"] == 1
