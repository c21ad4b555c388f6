import copy
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from helpers import new_run, planted_part
from milbench.augment import Augmentation
from milbench.augment.mixup import IntraMixUp
from milbench.models import Bag
from milbench.models.abmil import ABMIL
from milbench.models.mean import MeanPool
from milbench.training.data import Part, Slide, sums_of
from milbench.training.loop import train
from milbench.training.scaling import Scaler
from milbench.training.settings import Training

SMALL = partial(ABMIL, width=16, attention_width=8)


def trained(*arguments, **options):
    run = new_run(*arguments, **options)
    train([run])
    return run


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("adam", partial(torch.optim.Adam, betas=(0.5, 0.9))),
        ("adamw", partial(torch.optim.AdamW, betas=(0.5, 0.9))),
        ("sgd", partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
    ],
)
@pytest.mark.parametrize("tiles", [(3, 9), (3, 20_000)])
def test_full_batches_match_a_loop_written_the_usual_way(name, optimizer, tiles):
    part = planted_part(6, tiles=tiles)
    settings = {"epochs": 5, "lr": 0.05, "batch_size": 6, "weight_decay": 0.1, "optimizer": name}
    settings |= {"schedule": "cosine", "min_lr": 0.01, "standardize": False}
    run = new_run(MeanPool, part, **settings, **({} if name == "sgd" else {"betas": (0.5, 0.9)}))
    plain = copy.deepcopy(run.model.head)
    train([run])

    steps = optimizer(plain.parameters(), lr=0.05, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(steps, 5, eta_min=0.01)
    means = torch.stack([slide.features.mean(0) for slide in part.slides])
    for recorded in run.history["train_loss"]:
        steps.zero_grad()
        (loss := functional.cross_entropy(plain(means), part.targets)).backward()
        assert recorded == pytest.approx(loss.item(), abs=1e-5)
        steps.step()
        schedule.step()
    torch.testing.assert_close(run.model.head.weight, plain.weight, atol=1e-4, rtol=0)


def test_the_epoch_of_lowest_validation_loss_is_kept_and_patience_stops():
    clean = planted_part(16, seed=1)
    validation = Part(clean.slides, torch.cat([clean.targets[:12], clean.targets[12:].flip(1)]))
    run = trained(SMALL, planted_part(16), validation, epochs=100, lr=0.003, patience=3)
    losses = run.history["val_loss"]
    assert 1 < run.kept_epoch == np.argmin(losses) + 1 == len(losses) - 3
    p = run.predict(validation.slides).probabilities
    assert -(validation.targets * p.log()).sum(1).mean() == pytest.approx(min(losses), abs=1e-5)


def test_the_cap_applies_to_training_bags_only():
    class Watch(Augmentation):
        seen = ()

        def __call__(self, sample, draws):
            self.seen += (sample,)
            return sample

    part = planted_part(2, tiles=(30, 31))
    run = trained(SMALL, part, augmentation=(watch := Watch()), max_tiles=5, epochs=3)
    assert {len(sample.features) for sample in watch.seen} == {5}
    assert len({sample.features.sum().item() for sample in watch.seen}) == 6
    assert len(run.predict(part.slides).scores[0]) == 30
    assert len(watch.seen) == 6


def test_a_run_repeats_and_an_idle_augmentation_changes_nothing():
    part, model = planted_part(10), partial(SMALL, dropout=0.3)

    def predictions(**options):
        torch.rand(7)  # whatever else the process did must not matter
        return trained(model, part, epochs=2, **options).predict(part.slides).probabilities

    assert torch.equal(predictions(), predictions(augmentation=IntraMixUp(beta=0)))
    assert not torch.equal(predictions(), predictions(augmentation=IntraMixUp()))
    assert not torch.equal(predictions(), predictions(seed=1))


def test_a_nan_loss_names_the_slide_and_the_epoch():
    part = planted_part(6)
    part.slides[4].features[0, 0] = torch.nan
    run = trained(SMALL, part, standardize=False)
    assert "epoch 1, on slide s4" in run.failure


def test_the_scaler_matches_scikit_learn_and_spares_constant_features():
    bags = [torch.randn(n, 4) * torch.tensor([1, 1e-4, 300, 0]) + 0.1 for n in (3, 50, 11)]
    scaler = Scaler.fit(sums_of([Slide("", bag) for bag in bags]))
    expected = StandardScaler().fit_transform(torch.cat(bags).double())
    np.testing.assert_allclose(scaler(torch.cat(bags)), expected, atol=2e-4)


def test_half_precision_features_train():
    part = planted_part(8)
    half = Part([s._replace(features=s.features.half()) for s in part.slides], part.targets)
    results = [trained(SMALL, each, epochs=2).predict(each.slides)[0] for each in (part, half)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_dropout_keeps_the_expected_embedding():
    model = ABMIL(4, 2, dropout=0.5, width=8)
    tile = torch.randn(1, 1, 4)
    noisy = model(Bag(tile.expand(20_000, 1, 4), noise=torch.rand(20_000, 1, 8))).logits
    assert noisy.std(0).min() > 0.01
    torch.testing.assert_close(noisy.mean(0), model(Bag(tile)).logits[0], atol=0.02, rtol=0)


def test_restarts_match_torchs_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 6)
    for epoch in range(14):
        ours = Training(lr=0.1, schedule="cosine", restart_every=6).learning_rate(epoch)
        assert ours == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_with_class_weights_each_class_counts_the_same_in_validation():
    whole = planted_part(8, seed=1)
    rows = [0, 2, 4, 6, 1]
    validation = Part([whole.slides[row] for row in rows], whole.targets[rows])
    train([run := new_run(MeanPool, planted_part(8), validation, epochs=1, class_weights=True)])
    losses = -(run.kept_scores[:, 0] * validation.targets).sum(1).log()
    expected = (losses[:4].mean() + losses[4]).item() / 2
    assert run.history["val_loss"] == [pytest.approx(expected, 1e-5)]
