"""Tiles per second through stain normalisation, on one core."""

from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from milbench.pipeline.workers.process import prepare_process
from milbench.slides.stain import STAINS, Stain, sample_pixels
from speed import inputs, peers
from speed.measure import OURS, Row, race


def rows(_: Path) -> Iterator[Row]:
    prepare_process()
    cv2.setNumThreads(1)
    tiles = (
        inputs.tissue(4096, 0.5)
        .reshape(16, 256, 16, 256, 3)
        .swapaxes(1, 2)
        .reshape(-1, 256, 256, 3)
    )
    for name, method in STAINS.items():
        contenders = {OURS: _ours(method(), tiles)}
        if name != "vahadane" and peers.installed("torchstain"):
            contenders["torchstain"] = _torchstain(name, tiles[:32])
        yield Row(
            f"Stain: {name}, a slide of 256 tiles, estimation included", "tiles/s", race(contenders)
        )


def _ours(method: Stain, tiles: np.ndarray) -> Callable[[], float]:
    def work() -> float:
        colours = method.estimate(sample_pixels(tiles))
        assert colours is not None
        method.normaliser(colours, method.fixed)(tiles.copy())
        return len(tiles)

    return work


def _torchstain(name: str, tiles: np.ndarray) -> Callable[[], float]:
    from torchstain import normalizers

    images = torch.from_numpy(tiles).permute(0, 3, 1, 2).float()
    normaliser = getattr(normalizers, f"{name.capitalize()}Normalizer")(backend="torch")
    normaliser.fit(images[0])
    options = {"stains": False} if name == "macenko" else {}
    return lambda: len([normaliser.normalize(image, **options) for image in images])
