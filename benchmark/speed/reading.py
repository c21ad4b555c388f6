"""Tiles per second from a slide, on one core."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from milbench.slides.reader import Slide
from speed import inputs, peers, plain
from speed.measure import OURS, Row, race

SIDE = 10_240


def rows(folder: Path) -> Iterator[Row]:
    cv2.setNumThreads(1)
    at_40x = {tile: inputs.jpeg_slide(folder, SIDE, 0.25, tile) for tile in (256, 240)}
    for tile, path in at_40x.items():
        yield _row(f"40x JPEG, stored {tile} px, grid from the corner", path, 512, _grid(512, 0))
        yield _row(f"40x JPEG, stored {tile} px, shifted grid", path, 512, _grid(512, 96))
    scattered = np.random.default_rng(0).integers((SIDE - 512) // 32, size=(100, 2)) * 32
    yield _row("40x JPEG, random positions", at_40x[240], 512, scattered[scattered[:, 1].argsort()])
    yield _row(
        "20x JPEG", inputs.jpeg_slide(folder, SIDE // 2, 0.5, 240), 256, _grid(256, 0, SIDE // 2)
    )
    yield _row("40x JPEG 2000", inputs.jpeg2000_slide(folder, 4096, 0.25), 512, _grid(512, 0, 4096))


def _grid(footprint: int, offset: int, side: int = SIDE) -> np.ndarray:
    steps = range(offset, side - footprint + 1, footprint)
    return np.array([(x, y) for y in steps for x in steps])


def _row(case: str, path: Path, footprint: int, coords: np.ndarray) -> Row:
    tile = np.empty((256, 256, 3), np.uint8)

    def ours(rough: bool) -> float:
        with Slide(path) as slide:
            view = slide.view(footprint, 256, rough)
            for x, y in coords.tolist():
                view.read(x, y, tile)
        return len(coords)

    def theirs(reader: Callable[[Path, int], Callable[[int, int], np.ndarray]]) -> float:
        read = reader(path, footprint)
        for x, y in coords.tolist():
            read(x, y)
        return len(coords)

    contenders = {OURS: partial(ours, False), "OpenSlide": partial(theirs, plain.openslide_reader)}
    if peers.installed("fastslide"):
        contenders["fastslide"] = partial(theirs, peers.fastslide_reader)
    rates = race(contenders | {"rough": partial(ours, True)}, rounds=5)
    rough = rates.pop("rough")
    ratios = ", ".join(f"{rough / rate:.2f}× {name}" for name, rate in list(rates.items())[1:])
    notes = [f"{_difference(path, footprint, coords, False):.2f} grey levels off"]
    if off := _difference(path, footprint, coords, True):
        notes.append(f"with `decode: rough` {ratios}, {off:.2f} off")
    return Row(f"Reading: {case}", "tiles/s", rates, notes)


def _difference(path: Path, footprint: int, coords: np.ndarray, rough: bool) -> float:
    reference, differences = plain.openslide_reader(path, footprint), []
    with Slide(path) as slide:
        view = slide.view(footprint, 256, rough)
        for x, y in coords[::7].tolist():
            view.read(x, y, tile := np.empty((256, 256, 3), np.uint8))
            differences.append(cv2.absdiff(tile, reference(x, y)).mean())
    return float(np.mean(differences))
