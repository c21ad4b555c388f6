"""Runs whose length milbench decides, and the probe."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from milbench.augment.base import Unchanged
from milbench.augment.mixup import InterMixUp
from milbench.models import probe
from milbench.models.abmil import ABMIL
from milbench.models.clam import SingleBranchCLAM
from milbench.models.mean import MeanPool
from milbench.training import automatic, checkpoints
from milbench.training.calibration import Calibration
from milbench.training.data import Part, Slide
from milbench.training.folds import inner_folds
from milbench.training.loop import train
from milbench.training.predictor import Predictor
from milbench.training.settings import Training
from milbench.training.solving import ProbeRun
from planted import new_run, planted_part

TEST = planted_part(60, seed=9)


def decided(model, part, augmentation=None, seed=0, **settings):
    settings = Training(**settings)
    return automatic.AutomaticRun(model, augmentation or Unchanged(), settings, part, seed=seed)


def solved(part, augmentation=None, **settings):
    train([run := ProbeRun(probe.Probe, augmentation or Unchanged(), Training(**settings), part)])
    return run


def scored(run, part=TEST, metric=metrics.roc_auc_score):
    return metric(part.targets[:, 1], run.predict(part.slides).probabilities[:, 1])


def lookalikes(seed, patients=30, each=4, share=0.3):
    """Labels are noise, and a patient's slides are nearly the same."""
    rng = np.random.default_rng(seed)
    faces = rng.normal(size=(patients, 1, 48)).repeat(each, 0)
    bags = torch.from_numpy(faces + 0.1 * rng.normal(size=(len(faces), 3, 48))).float()
    labels = (np.arange(patients) < share * patients).astype(int).repeat(each)
    slides = [Slide(str(number), bag) for number, bag in enumerate(bags)]
    return Part(slides, torch.eye(2)[labels], patients=list(np.arange(patients).repeat(each)))


@pytest.fixture
def brief(monkeypatch):
    for name in ("FEWEST_BAGS", "LEAST_PATIENCE", "USUAL_BAGS"):
        monkeypatch.setattr(automatic, name, 30)
    monkeypatch.setattr(automatic, "MOST_BAGS", 60)
    monkeypatch.setattr(automatic, "MOST_EPOCHS", 4)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=1), st.integers(0, 9))
def test_inner_folds_keep_patients_whole_and_every_class_to_learn_from(rows, seed):
    patients, labels = np.array(rows).T
    folds = inner_folds(Part([], torch.eye(3)[labels], patients=list(patients)), seed)
    assert (folds.sum(0) <= 1).all()
    for held_out in folds:
        assert held_out.any()
        assert not set(patients[held_out]) & set(patients[~held_out])
        assert set(labels[~held_out]) == set(labels)


def test_a_slow_learner_gets_the_time_that_it_needs():
    part = planted_part(40)
    runs = [new_run(MeanPool, part, None, InterMixUp(pairs="any"), epochs=5)]
    runs.append(decided(MeanPool, part, InterMixUp(pairs="any")))
    for run in runs:
        train([run])
    assert scored(runs[0]) < 0.9 < 0.97 < scored(runs[1])


def test_noise_is_answered_with_the_prevalence_though_patients_can_be_recognised():
    part, test = lookalikes(0), lookalikes(1, patients=200, each=1)
    train([run := decided(MeanPool, part)])
    guessing = metrics.log_loss(test.targets[:, 1], np.full(200, 0.3))
    assert scored(run, test, metrics.log_loss) < guessing + 0.15
    assert scored(solved(part), test, metrics.log_loss) < guessing + 0.15
    assert scored(solved(replace(part, patients=())), test, metrics.log_loss) > guessing + 0.5


@pytest.mark.parametrize("sigmoid_head", [False, True])
def test_calibration_finds_a_planted_temperature(sigmoid_head):
    generator = torch.Generator().manual_seed(0)
    truth = 2 * torch.randn(4000, generator=generator)
    labels = (torch.rand(4000, generator=generator) < truth.sigmoid()).long()
    scores = torch.stack([-2.5 * truth, 2.5 * truth], 1).sigmoid()[:, None]
    even = torch.tensor([0.5, 0.5])
    found, loss = Calibration.fit(
        scores, torch.eye(2)[labels], torch.ones(4000), even, sigmoid_head
    )
    assert found.sharpness == pytest.approx(0.4, rel=0.1)
    assert loss == pytest.approx(metrics.log_loss(labels, truth.sigmoid()), abs=0.005)


@pytest.mark.parametrize("settings", [{}, {"head": "sigmoid", "members": 2, "class_weights": True}])
def test_stacking_and_storing_change_nothing(brief, settings):
    model = partial(ABMIL, width=8, attention_width=4)
    new = [partial(decided, model, planted_part(12 + s), seed=s, **settings) for s in range(6)]
    train(together := [each() for each in new])
    train([alone := new[4]()])
    stored = Predictor.from_weights(new[4]().model, 12, together[4].weights())
    assert "calibration.sharpness" in stored.weights()
    found, expected = (each.predict(TEST.slides).members for each in (stored, alone))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [automatic.Pilot, automatic.AutomaticRun])
def test_an_interruption_changes_nothing(brief, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    new = partial(decided, partial(ABMIL, width=8, dropout=0.2), planted_part(10))
    end_epoch = kind._end_epoch

    def interrupted(run, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        end_epoch(run, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "_end_epoch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train([new()], checkpoints=tmp_path)
    train([resumed := new()], checkpoints=tmp_path)
    train([unbroken := new()])
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=0, rtol=0)


def test_with_one_patient_of_each_class_it_trains_without_a_pilot(brief):
    train([run := decided(MeanPool, planted_part(2))])
    assert (run.kept_epoch, run.history["val_loss"]) == (15, [])
    assert scored(solved(planted_part(2))) > 0.7


def test_the_epoch_is_chosen_by_the_loss_of_the_predictions_alone():
    validation = planted_part(10, seed=3)
    train([run := new_run(SingleBranchCLAM, planted_part(8), validation, epochs=2)])
    expected = scored(run, validation, metrics.log_loss)
    assert min(run.history["val_loss"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("classes", "balanced"), [(3, False), (3, True)])
def test_the_probe_is_scikit_learns_logistic_regression(classes, balanced, monkeypatch):
    monkeypatch.setattr(probe, "PENALTIES", [0.05])
    part = planted_part(50, classes=classes)
    part = part.subset((np.arange(50) < 20) | (np.arange(50) % classes > 0))
    run = solved(part, standardize=False, class_weights=balanced)
    x, new = (np.stack([s.features.mean(0) for s in each.slides]) for each in (part, TEST))
    strength = 0.05 * len(x) * x.var(0).mean()
    theirs = LogisticRegression(
        alpha=strength, tol=1e-9, class_weight="balanced" * balanced or None
    )
    theirs.fit(x.astype(float), part.targets.argmax(1))
    found = run.predict(TEST.slides).probabilities
    np.testing.assert_allclose(found, theirs.predict_proba(new), atol=1e-3)


def test_the_probe_learns_from_augmented_bags_and_no_fold_sees_its_held_out_ones():
    part, test = lookalikes(0), lookalikes(1, patients=200, each=1)
    assert scored(solved(part, InterMixUp(pairs="any")), test, metrics.log_loss) < 0.75
    plain, mixed = solved(planted_part(40)), solved(planted_part(40), InterMixUp(pairs="any"))
    assert scored(mixed) > 0.97
    assert not torch.allclose(plain.model.head.weight, mixed.model.head.weight, atol=0.01)
