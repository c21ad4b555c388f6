"""Gated ABMIL and CLAM on 300 bags of 2,000 to 40,000 tiles in float16, on one GPU."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from milbench.augment.base import Unchanged
from milbench.augment.mixup import IntraMixUp
from milbench.components import Component
from milbench.features import store
from milbench.models.abmil import ABMIL
from milbench.models.clam import SingleBranchCLAM
from milbench.pipeline.records import read_record
from milbench.pipeline.specs import Method, RunSpec, SplitData
from milbench.pipeline.workers.trainer import Trainer
from milbench.runtime.work import Seat
from milbench.storage import OutputFolder
from milbench.training.settings import Training
from speed import plain
from speed.measure import OURS, PLAIN, Row

BAGS, WIDTH, FOLDS, SEEDS, EPOCHS = 300, 1536, 5, 3, 5
MODELS: dict[str, tuple[Component[Any], Callable[[], Any]]] = {
    "gated ABMIL": (Component.of(ABMIL, gated=True), partial(plain.GatedABMIL, WIDTH, 2)),
    "CLAM": (Component.of(SingleBranchCLAM), partial(plain.CLAM, WIDTH, 2)),
}
ARMS: dict[str, Component[Any]] = {
    "none": Component.of(Unchanged),
    "linear": Component.of(IntraMixUp),
}
STEPS = BAGS - BAGS // FOLDS


def rows(folder: Path) -> Iterator[Row]:
    output = OutputFolder(folder / "trained")
    bags = _cohort(output)
    files, labels = {str(n): str(n) for n in range(BAGS)}, {str(n): n % 2 for n in range(BAGS)}
    splits = []
    for fold in range(FOLDS):
        train = {name: label for name, label in labels.items() if int(name) % FOLDS != fold}
        splits.append(SplitData(files, ["a", "b"], train, {}, sorted(labels.keys() - train.keys())))
    size = sum(bag.nbytes for bag in bags)

    on_card = [bag.cuda() for bag in bags[:STEPS]]
    for title, (model, theirs) in MODELS.items():
        rates = {
            OURS: _ours(output, model, splits, SEEDS, 1.0),
            PLAIN: _plain(theirs, lambda: (on_card[i] for i in torch.randperm(STEPS).tolist())),
        }
        yield Row(f"Training: {title}, {size / 2**30:.0f} GiB of bags", "steps/s", rates)
    del on_card[:]

    share = size / 4 / torch.cuda.get_device_properties().total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share)
    mapped: Any = bags[:STEPS]
    loader = DataLoader(mapped, None, True, num_workers=8, pin_memory=True, persistent_workers=True)
    for title, (model, theirs) in MODELS.items():
        rates = {
            OURS: _ours(output, model, splits[:1], 1, share),
            PLAIN: _plain(theirs, lambda: (bag.cuda(non_blocking=True) for bag in loader)),
        }
        yield Row(f"Training: {title}, with memory for a quarter of them", "steps/s", rates)


def _cohort(output: OutputFolder) -> list[Tensor]:
    sizes = np.geomspace(2000, 40_000, BAGS).astype(int)
    for number, size in enumerate(np.random.default_rng(0).permutation(sizes).tolist()):
        bag = torch.randn(size, WIDTH, device="cuda", dtype=torch.float16)
        with store.sealed(output.features(str(number))) as path, store.create_h5(path) as file:
            file["features"] = bag.cpu().numpy()
            file["sums"] = torch.stack([bag.double().sum(0), bag.double().square().sum(0)]).cpu()
    return [store.map_features(output.features(str(number)))[0] for number in range(BAGS)]


def _ours(
    output: OutputFolder,
    model: Component[Any],
    splits: Sequence[SplitData],
    seeds: int,
    share: float,
) -> float:
    """With the copy to the card, the tests, and the runs' files."""
    jobs = [
        [RunSpec(Method(model, arm, Training(epochs=EPOCHS)), data, seed + 100 * seeds)]
        for arm, data, seed in product(ARMS.values(), splits, range(seeds))
    ]
    started, trainer = time.perf_counter(), Trainer(output, jobs, Seat("", "cuda", 1, share))
    for number, (spec,) in enumerate(jobs):
        trainer(number)
        if (record := read_record(output.run(spec.key))) is None or record.failure:
            raise RuntimeError(record and record.failure)
    return len(jobs) * EPOCHS * STEPS / (time.perf_counter() - started)


def _plain(build: Callable[[], Any], epoch: Callable[[], Iterable[Tensor]]) -> float:
    """One run after another, so an epoch of each arm gives the rate. A first one warms up."""
    seconds = {}
    for arm in ("none", *ARMS):
        started = time.perf_counter()
        plain.train_in_16_bits(build().cuda(), epoch(), arm)
        seconds[arm] = time.perf_counter() - started
    return len(ARMS) * STEPS / sum(seconds.values())
