"""Whole studies through the command line: against a plain script, and the platform's overhead."""

import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from speed import inputs, plain
from speed.measure import CORES, OURS, PLAIN, Row

EPOCHS, SPLITS, WEIGHTS = 50, 8, (0.0, 0.5)
ARMS = {
    "none": {"name": "none"},
    "same_class": {"name": "inter_mixup", "pairs": "same_class"},
    "any": {"name": "inter_mixup", "pairs": "any"},
    "linear": {"name": "intra_mixup", "kind": "linear"},
    "multilinear": {"name": "intra_mixup", "kind": "multilinear"},
}


def mixup_rows(folder: Path) -> Iterator[Row]:
    study = write_study(
        folder / "mixup",
        [1024] * 40,
        512,
        models=[{"name": "dsmil", "query": "linear", "instance_weight": w} for w in WEIGHTS],
        augmentations=list(ARMS.values()),
        splits={"scheme": "holdout", "repeats": SPLITS},
        training={"epochs": EPOCHS, "standardize": False},
    )
    runs = list(product(WEIGHTS, ARMS, range(SPLITS)))
    ours = seconds("run", study)
    started = time.perf_counter()
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        pool.starmap(partial(_plain_run, study.parent), runs, chunksize=1)
    theirs = time.perf_counter() - started
    rates = {OURS: len(runs) / ours, PLAIN: len(runs) / theirs}
    case = f"Study: 2 DSMIL settings × 5 MixUp arms × {SPLITS} splits, {EPOCHS} epochs"
    yield Row(case, "runs/s", rates, [f"{ours:.0f} s against {theirs:.0f} s"])


def overhead_rows(folder: Path) -> Iterator[Row]:
    study = write_study(
        folder / "tiny",
        [4] * 20,
        8,
        models=[{"name": "max", "lr": 0.01 * (1 + step)} for step in range(10)],  # never stacked
        splits={"folds": 5, "repeats": 20},
        training={"epochs": 1},
    )
    yield Row("Overhead: 1,000 tiny runs", "s per run", {OURS: seconds("run", study) / 1000})
    yield Row("Overhead: that study again", "s", {OURS: seconds("run", study)})
    yield Row("Overhead: --help", "s", {OURS: min(seconds("--help") for _ in range(3))})


def write_study(folder: Path, sizes: list[int], width: int, **keys: object) -> Path:
    (folder / "features").mkdir(parents=True)
    for slide in inputs.bags(sizes, width).slides:
        np.save(folder / "features" / f"{slide.name}.npy", slide.features.numpy())
    rows = [f"{index},{index},{index % 2}\n" for index in range(len(sizes))]
    (folder / "labels.csv").write_text("slide_id,patient_id,label\n" + "".join(rows))
    datasets = {"synthetic": {"labels": "labels.csv", "features": "features"}}
    (folder / "study.yaml").write_text(json.dumps({"datasets": datasets} | keys))
    return folder / "study.yaml"


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "milbench", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _plain_run(folder: Path, weight: float, arm: str, split: int) -> None:
    torch.set_num_threads(1)
    order = np.random.default_rng(split).permutation(40)
    bags = [torch.from_numpy(np.load(folder / "features" / f"{index}.npy")) for index in order]
    model = plain.DSMIL(512, 2, weight=weight)
    plain.train(model, bags[:32], torch.eye(2)[(order[:32] % 2).tolist()], EPOCHS, arm)
    with torch.no_grad():
        for bag in bags[32:]:
            model(bag)
