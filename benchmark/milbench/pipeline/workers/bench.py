"""What the workers that train and search share: mapped features, and runs built on them."""

from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from milbench.augment.gan import MapMaker
from milbench.augment.generated import WithGan
from milbench.components import Component
from milbench.errors import Refusal, some
from milbench.features import store
from milbench.models import Model
from milbench.pipeline.records import WEIGHTS, Record, read_gan
from milbench.pipeline.specs import GanSpec, RunSpec, SplitData
from milbench.pipeline.workers.process import prepare_process
from milbench.runtime.work import Seat
from milbench.storage import OutputFolder, intact
from milbench.training import classification
from milbench.training.data import Part, Slide
from milbench.training.ensemble import assemble
from milbench.training.loop import kind_of_run
from milbench.training.predictor import Predictor
from milbench.training.run import Run
from milbench.training.settings import Training

# Of a worker's share of a card, this much may hold features; the rest is for training.
FEATURE_SHARE_OF_CARD = 0.5


class Bench:
    def __init__(self, output: OutputFolder, seat: Seat) -> None:
        prepare_process()
        self.output, self.seat = output, seat
        self.memory_share = seat.gpu_share * (1 - FEATURE_SHARE_OF_CARD)
        self._files: dict[str, str] = {}
        self._slides: dict[str, Slide] = {}

    def new_run(self, spec: RunSpec) -> Run:
        data, method = spec.data, spec.method
        if method.training.patience and not data.val:
            raise Refusal("every validation slide failed.")
        train = self.training_part(data)
        if data.unnormalised:
            keys = {name: data.unnormalised.get(name, data.files[name]) for name in data.train}
            train = replace(train, unnormalised=self._map(keys))
        train = replace(train, others=self._map(data.others))
        augmentation = method.augmentation.build()
        if spec.gan and isinstance(augmentation, WithGan):
            augmentation.maker = self._map_maker(spec.gan, train)
        validation = self._part(data, data.val) if data.val else None
        kind = kind_of_run(method.model.type, method.training)
        recipe = method.model.build, augmentation, method.training
        return kind(*recipe, train, validation, spec.seed, self.seat.device)

    def training_part(self, data: SplitData) -> Part:
        trained = set(data.train.values())
        if lost := [name for label, name in enumerate(data.classes) if label not in trained]:
            raise Refusal(f"every training slide of class {some(lost)} failed.")
        return replace(self._part(data, data.train), patients=data.patients)

    def slides(self, files: dict[str, str]) -> dict[str, Slide]:
        """Map a feature set, and keep it for the next job. What fits moves to the GPU."""
        if files is not self._files:
            self._files, self._slides = {}, {}
            slides = self._map(files)
            if self.seat.device == "cuda":
                card = torch.cuda.get_device_properties().total_memory
                room = card * self.seat.gpu_share * FEATURE_SHARE_OF_CARD
                sizes = accumulate(slide.features.nbytes for slide in slides)
                slides = [
                    s.to("cuda") if size < room else s
                    for s, size in zip(slides, sizes, strict=True)
                ]
            self._files, self._slides = files, {slide.name: slide for slide in slides}
        return self._slides

    def _map(self, files: dict[str, str]) -> list[Slide]:
        return [
            Slide(name, *store.map_features(self.output.features(key)))
            for name, key in files.items()
        ]

    def _part(self, data: SplitData, labels: dict[str, int]) -> Part:
        slides = self.slides(data.files)
        targets = classification.targets(list(labels.values()), len(data.classes))
        drawn = {
            name: slides[name]._replace(tumour=torch.from_numpy(np.load(self.output.tumour(key))))
            for name, key in data.tumour.items()
            if name in labels
        }
        own = [drawn.get(name, slides[name]) for name in labels]
        return Part(own, torch.from_numpy(targets), positive=0 if data.positive == 0 else 1)

    def _map_maker(self, spec: GanSpec, train: Part) -> MapMaker:
        folder = self.output.gan(spec.key)
        if failure := read_gan(folder).failure:
            raise OSError(f"its GAN is missing: {failure}")
        maker = MapMaker(spec.settings, train.slides[0].features.shape[1], train.targets.shape[1])
        maker.load_state_dict(load_file(folder / WEIGHTS))
        return maker.to(self.seat.device)


def load_predictor(
    folder: Path, record: Record, model: Component[Model], training: Training, device: str
) -> Predictor:
    if not intact(folder / WEIGHTS):
        raise Refusal(f"{folder / WEIGHTS} is missing or damaged. Run the study again.")
    with torch.random.fork_rng(devices=[]):
        built = assemble(model.build, record.width, len(record.classes), training, record.positive)
    return Predictor.from_weights(built, record.width, load_file(folder / WEIGHTS), device)
