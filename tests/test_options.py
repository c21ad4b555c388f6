"""Every option of every model, augmentation and of training changes what a run gives, and
survives the way from a study to an exported model's prediction."""

from functools import cache, partial
from typing import Literal, get_args, get_origin

import h5py
import pytest
import torch

import milbench
from helpers import in_process, new_run, planted_part, unpublished, write_study
from milbench.analysis.decision import Decision
from milbench.augment import Augmentation
from milbench.components import built_in
from milbench.models import Model
from milbench.models.abmil import ABMIL
from milbench.options import declared_options
from milbench.pipeline.sources import load_results
from milbench.training.loop import train
from milbench.training.settings import Training

SMALL = partial(ABMIL, width=8, attention_width=4)
# These need a GAN, regions or a study, and have tests of their own.
ELSEWHERE = {"steps", "gan", "share", "unnormalised", "seeds", "patience", "other_from"}
ELSEWHERE |= {"select_top", "select_above"}
COSINE = {"schedule": "cosine", "epochs": 4}
BESIDE = {"min_lr": COSINE, "restart_every": COSINE, "neighbours": {"pairing": "similar"}}
VALUES = {"betas": (0.5, 0.9), "min_lr": 1e-4, "restart_every": 2, "low": 0.55, "rate": 0.9}
VALUES |= {"optimizer": "sgd"}
OPTIONS = [
    (owner, name)
    for owner in (*built_in(Model).values(), *built_in(Augmentation).values(), Training)
    for name in declared_options(owner).keys() - ELSEWHERE
]


def another_value(name, declared):
    default = declared.default
    if name in VALUES:
        return VALUES[name]
    if get_origin(declared.type) is Literal:
        return next(choice for choice in get_args(declared.type) if choice != default)
    if isinstance(default, bool):
        return not default
    if isinstance(default, float):
        return default / 2 or 0.3
    return 3 if default is None else default // 2 or 2


def outcome(owner, **options):
    part = planted_part(7, tiles=(40, 50))
    if owner is Training:
        run = new_run(SMALL, part, **{"epochs": 2} | options)
    elif issubclass(owner, Model):
        run = new_run(partial(owner, **options), planted_part(3, tiles=(40, 50)), epochs=1)
    else:
        run = new_run(SMALL, part, augmentation=owner(**options), epochs=3)
    train([run])
    return torch.cat(
        [
            run.predict(part.slides[:1]).probabilities[0],
            torch.tensor(run.history["train_loss"][-1:]),
        ]
    )


usual = cache(outcome)


@pytest.mark.parametrize(
    ("owner", "name"), sorted(OPTIONS, key=str), ids=lambda x: getattr(x, "__name__", x)
)
def test_an_option_has_an_effect(owner, name):
    beside = {} if issubclass(owner, Model) else BESIDE.get(name, {})
    changed = outcome(owner, **beside, **{name: another_value(name, declared_options(owner)[name])})
    assert not torch.equal(changed, usual(owner, **beside))


ENTRIES = {
    f"{owner.name}-{name}": {"name": owner.name, name: another_value(name, declared)}
    for owner in built_in(Model).values()
    for name, declared in declared_options(owner).items()
} | {
    name: {
        "name": "mean",
        "members": 3,
        **BESIDE.get(name, {}),
        name: another_value(name, declared),
    }
    for owner in (Training, Decision)
    for name, declared in declared_options(owner).items()
    if name not in {"other_from", "select_top", "select_above"}  # these need regions
}
ENTRIES |= {"members": {"name": "mean", "members": 2}, "seeds": {"name": "mean", "seeds": 2}}
ENTRIES["keep_best"] |= {"keep_best": 2}
ENTRIES["other_quantile"] |= {"other": "entropy"}
ENTRIES["min_top_score"] |= {"other": "top_score", "min_top_score": 0.6}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, part = tmp_path_factory.mktemp("options"), planted_part(10)
    (folder / "features").mkdir()
    for slide in part.slides:
        with h5py.File(folder / "features" / f"{slide.name}.h5", "w") as file:
            file.update(features=slide.features.numpy(), coords=slide.coords.numpy())
    rows = (f"s{number},p{number},{'ab'[number % 2]}" for number in range(10))
    (folder / "labels.csv").write_text("\n".join(["slide_id,patient_id,label", *rows]))
    keys = {
        "datasets": {"cohort": {"labels": "labels.csv", "features": "features", "positive": "a"}},
        "models": [entry | {"alias": alias} for alias, entry in ENTRIES.items()],
        "splits": {"scheme": "holdout", "test": 0.2, "repeats": 1, "validation": 0.25},
        "training": {"epochs": 2},
    }
    with in_process(), unpublished():
        milbench.run(write_study(folder, **keys), quiet=True)
    return folder, load_results([folder / "out"])


@pytest.mark.parametrize("alias", ENTRIES)
def test_an_option_survives_training_export_and_prediction(trained, alias, tmp_path):
    folder, results = trained
    run = results.runs.filter(model=alias)["run_id"][0]
    expected = results.predictions.filter(run_id=run).row(0, named=True)
    milbench.export(folder / "out", tmp_path, run=run, quiet=True)
    found = milbench.predict(tmp_path, folder / f"features/{expected['slide_id']}.h5", quiet=True)
    assert found["p_a"].item() == pytest.approx(expected["p_a"], abs=1e-5)
    assert found["prediction"].item() == expected["prediction"]
