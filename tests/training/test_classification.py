import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from milbench.training.classification import metrics


@given(st.integers(2, 5), st.integers(0, 30), st.integers(0, 999))
def test_metrics_match_scikit_learn_ties_included(classes, extra, seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=extra)]
    p = rng.dirichlet(np.ones(classes), 6)[rng.integers(6, size=len(labels))]
    called, binary = p.argmax(1), classes == 2
    ours = metrics(labels, p, 0 if binary else None)
    expected = {
        "accuracy": sk.accuracy_score(labels, called),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, called),
        "macro_f1": sk.f1_score(labels, called, average="macro"),
        "auc": sk.roc_auc_score(labels, p[:, 1] if binary else p, multi_class="ovr"),
        "sensitivity": sk.recall_score(labels, called, pos_label=0) if binary else None,
        "specificity": sk.recall_score(labels, called, pos_label=1) if binary else None,
    }
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_an_absent_class_leaves_metrics_undefined():
    scores = metrics(np.array([1, 1]), np.array([[0.2, 0.8], [0.6, 0.4]]), 1)
    assert (scores["accuracy"], scores["sensitivity"]) == (0.5, 0.5)
    assert {scores[m] for m in ("auc", "balanced_accuracy", "macro_f1", "specificity")} == {None}
