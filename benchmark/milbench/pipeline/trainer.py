"""The worker that trains runs and writes their files."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from milbench.augment import Augmentation
from milbench.components import Component
from milbench.errors import Refusal, describe, some
from milbench.features import store
from milbench.models import Model
from milbench.pipeline.process import prepare_process
from milbench.pipeline.records import SCORES, WEIGHTS, Record, write_record
from milbench.runtime.work import Seat
from milbench.storage import OutputFolder, atomic
from milbench.training import classification
from milbench.training.data import Part, Slide
from milbench.training.loop import train
from milbench.training.run import Run
from milbench.training.settings import Training

# Of a worker's share of a card, this much may hold features; the rest is for training.
FEATURE_SHARE_OF_CARD = 0.5


@dataclass(frozen=True)
class SplitData:
    """One feature set under one split. The test part's labels never reach a worker."""

    files: dict[str, str]
    """Each usable slide's feature key. All splits of a feature set share this mapping."""
    classes: list[str]
    train: dict[str, int]
    val: dict[str, int]
    test: list[str]


@dataclass(frozen=True)
class RunSpec:
    key: str
    data: SplitData
    model: Component[Model]
    augmentation: Component[Augmentation]
    training: Training
    seed: int


class Trainer:
    """Its jobs are lists of indices into `specs`: runs of one configuration."""

    def __init__(self, output: OutputFolder, specs: Sequence[RunSpec], seat: Seat) -> None:
        prepare_process()
        self.output, self.specs, self.seat = output, specs, seat
        self._files: dict[str, str] = {}
        self._slides: dict[str, Slide] = {}

    def __call__(self, job: Sequence[int]) -> None:
        specs = [self.specs[index] for index in job]
        try:
            self._train(specs)
        except Exception as error:  # noqa: BLE001 - a user's model can raise anything
            traceback.print_exc()
            if len(specs) == 1:
                record = Record(failure=describe(error), retry=not isinstance(error, Refusal))
                return write_record(self.output.run(specs[0].key), record)
        else:
            return None
        for index in job:  # each on its own, so that only the one at fault fails
            self([index])
        return None

    def _train(self, specs: Sequence[RunSpec]) -> None:
        started = time.time()
        self._load(specs[0].data.files)
        runs = [self._new_run(spec) for spec in specs]
        train(runs, self.seat.gpu_share * (1 - FEATURE_SHARE_OF_CARD))
        seconds = (time.time() - started) / len(specs)
        for spec, run in zip(specs, runs, strict=True):
            folder = self.output.run(spec.key)
            probabilities = {} if run.failure else self._test(spec, run, folder)
            record = Record(
                failure=run.failure,
                classes=spec.data.classes,
                model=spec.model.reference,
                options={name: str(value) for name, value in spec.model.options.items()},
                probabilities=probabilities,
                history=run.history,
                epoch=None if run.failure else run.kept_epoch,
                node=self.seat.node,
                started=started,
                seconds=seconds,
            )
            write_record(folder, record)

    def _new_run(self, spec: RunSpec) -> Run:
        data = spec.data
        trained = set(data.train.values())
        if lost := [name for label, name in enumerate(data.classes) if label not in trained]:
            raise Refusal(f"every training slide of class {some(lost)} failed.")
        if not data.test or (spec.training.patience and not data.val):
            raise Refusal(f"every {'validation' if data.test else 'test'} slide failed.")

        def part(labels: dict[str, int]) -> Part:
            targets = classification.targets(list(labels.values()), len(data.classes))
            return Part([self._slides[name] for name in labels], torch.from_numpy(targets))

        return Run(
            spec.model.build,
            spec.augmentation.build(),
            spec.training,
            part(data.train),
            part(data.val) if data.val else None,
            spec.seed,
            self.seat.device,
        )

    def _test(self, spec: RunSpec, run: Run, folder: Path) -> dict[str, list[float]]:
        names = spec.data.test
        probabilities, scores = run.predict([self._slides[name] for name in names])
        if not probabilities.isfinite().all():
            run.failure = "its test predictions are not finite. Try a lower lr."
            return {}
        with atomic(folder / WEIGHTS) as temporary:
            save_file(run.weights(), temporary)
        with atomic(folder / SCORES) as temporary:
            save_file({n: s.clone() for n, s in zip(names, scores, strict=True)}, temporary)
        return dict(zip(names, probabilities.tolist(), strict=True))

    def _load(self, files: dict[str, str]) -> None:
        """Map a feature set, and keep it for the next job. It moves to the GPU if it fits."""
        if files is self._files:
            return
        self._files, self._slides = {}, {}
        slides = [
            Slide(name, *store.map_features(self.output.features(key)))
            for name, key in files.items()
        ]
        if self.seat.device == "cuda":
            card = torch.cuda.get_device_properties().total_memory
            room = card * self.seat.gpu_share * FEATURE_SHARE_OF_CARD
            if sum(slide.features.nbytes for slide in slides) < room:
                slides = [slide.to("cuda") for slide in slides]
        self._files, self._slides = files, {slide.name: slide for slide in slides}
