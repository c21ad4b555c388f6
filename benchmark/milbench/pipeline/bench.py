"""What the workers that train and search share: mapped features, and runs built on them."""

import torch

from milbench.errors import Refusal, some
from milbench.features import store
from milbench.pipeline.process import prepare_process
from milbench.pipeline.specs import RunSpec
from milbench.runtime.work import Seat
from milbench.storage import OutputFolder
from milbench.training import classification
from milbench.training.data import Part, Slide
from milbench.training.run import Run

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
        trained = set(data.train.values())
        if lost := [name for label, name in enumerate(data.classes) if label not in trained]:
            raise Refusal(f"every training slide of class {some(lost)} failed.")
        if method.training.patience and not data.val:
            raise Refusal("every validation slide failed.")
        slides = self.slides(data.files)

        def part(labels: dict[str, int]) -> Part:
            targets = classification.targets(list(labels.values()), len(data.classes))
            return Part([slides[name] for name in labels], torch.from_numpy(targets))

        return Run(
            method.model.build,
            method.augmentation.build(),
            method.training,
            part(data.train),
            part(data.val) if data.val else None,
            spec.seed,
            self.seat.device,
        )

    def slides(self, files: dict[str, str]) -> dict[str, Slide]:
        """Map a feature set, and keep it for the next job. It moves to the GPU if it fits."""
        if files is not self._files:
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
        return self._slides
