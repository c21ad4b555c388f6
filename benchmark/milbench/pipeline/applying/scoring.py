"""Runs trained models on stored features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from milbench.features import store
from milbench.models import Model
from milbench.pipeline import cards
from milbench.pipeline.applying.choice import Trained
from milbench.pipeline.manifest import RunEntry
from milbench.pipeline.records import Record
from milbench.pipeline.workers.bench import load_predictor
from milbench.search_space import chosen
from milbench.training.data import Slide
from milbench.training.predictor import Prediction
from milbench.training.settings import Training

BAGS_AT_ONCE = 256


class Scorer:
    def __init__(self, trained: Trained, trust_code: bool, device: str = "cpu") -> None:
        self.trained, self.device = trained, device
        configuration = trained.configuration
        self.model = cards.rebuild(configuration.model, Model, trained.output, trust_code)
        self._training = configuration.training

    def __call__(
        self, run: RunEntry, record: Record, files: Sequence[Path]
    ) -> Iterator[Prediction]:
        """For a few bags at a time."""
        model = self.model.with_options(chosen("model", run.chosen))
        stored = self._training | chosen("training", run.chosen)
        training = Training(**cards.restored_options(Training, stored))
        folder = self.trained.output.run(run.trained)
        predictor = load_predictor(folder, record, model, training, self.device)
        for start in range(0, len(files), BAGS_AT_ONCE):
            some = files[start : start + BAGS_AT_ONCE]
            yield predictor.predict([Slide(path.name, *store.map_features(path)) for path in some])


@contextmanager
def torch_settings_kept() -> Iterator[None]:
    """A worker that runs in the user's process sets it up for itself."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
