"""Memory at ten times the usual sizes, through the workers that `milbench run` uses."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from milbench.augment.base import Unchanged
from milbench.components import Component
from milbench.features import store
from milbench.features.encoder import Encoder
from milbench.features.weights import own_encoder
from milbench.models.abmil import ABMIL
from milbench.pipeline.specs import Method, RunSpec, SplitData
from milbench.pipeline.workers.embedder import EmbedJob, SlideEmbedder
from milbench.pipeline.workers.tiler import TileJob, Tiler
from milbench.pipeline.workers.trainer import Trainer
from milbench.runtime.work import Seat
from milbench.slides.tiling import Recipe, Tiling
from milbench.storage import OutputFolder
from milbench.training.settings import Training
from speed import inputs
from speed.measure import OURS, Row, apart, peak_memory

SEAT = Seat("here")


class Strided(Encoder):
    """Nearly free, with ResNet18's width: an encoder's own memory does not depend on the slide."""

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        return tiles[:, :2, ::16, ::16].flatten(1)


def rows(folder: Path) -> Iterator[Row]:
    for side in (10_000, 100_000):
        yield apart(_slide_row, folder, inputs.repeated_slide(folder, side, 0.25), side)
    for sizes in ([10_000] * 10, [10_000] * 100, [100_000] + [1_000] * 9):
        yield apart(_cohort_row, folder, sizes)


def _slide_row(folder: Path, slide: Path, side: int) -> Row:
    output, recipe, notes = OutputFolder(folder / "memory"), Recipe(Tiling(), None, 0), list[str]()
    spec = own_encoder(Component(f"{__name__}:Strided"))
    spec.export(output.encoder(spec.key))
    started = time.perf_counter()
    with peak_memory(notes):
        tiles = recipe.key(Tiler(output, SEAT)(TileJob(slide, None, recipe, 0.25)), 0.25)
    with peak_memory(notes):
        SlideEmbedder(output, output, spec, None, SEAT)(
            EmbedJob(slide, recipe.tiling, tiles, "slide", spec.key, "")
        )
    count = len(store.map_features(output.features("slide"))[0])
    rate = {OURS: count / (time.perf_counter() - started)}
    notes = [f"{count:,} tiles", f"tiling {notes[0]}", f"embedding {notes[1]}"]
    return Row(f"Memory: a slide of {side:,} px a side, with no pyramid", "tiles/s", rate, notes)


def _cohort_row(folder: Path, sizes: list[int]) -> Row:
    output, notes = OutputFolder(folder / "memory"), list[str]()
    block = np.random.default_rng(0).standard_normal((1000, 512), np.float32)
    for index, size in enumerate(sizes):
        store.write_features(output.features(str(index)), [block] * (size // 1000), size, None, {})
    labels = {str(index): index % 2 for index in range(len(sizes))}
    data = SplitData({name: name for name in labels}, ["a", "b"], labels, {}, ["0"])
    epochs = 10**6 // sum(sizes)  # the same work for each cohort
    method = Method(
        Component.of(ABMIL, gated=True),
        Component.of(Unchanged),
        Training(epochs=epochs, batch_size=8),
    )
    started = time.perf_counter()
    with peak_memory(notes):
        Trainer(output, [[RunSpec(method, data, seed=0)]], SEAT)(0)
    rate = {OURS: epochs * sum(sizes) / (time.perf_counter() - started)}
    gibibytes = sum(sizes) * 512 * 4 / 2**30
    case = f"gated ABMIL on {len(sizes)} bags of up to {max(sizes):,} tiles, {gibibytes:.1f} GiB"
    return Row(f"Memory: {case}", "tiles/s", rate, notes)
