"""Synthetic slides that look a little like H&E, for the demo, the tests and the timings."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import tifffile

GLASS, PALE_STROMA, DARK_STROMA = (243, 242, 244), (240, 196, 216), (214, 126, 170)
NUCLEUS = np.array((84, 48, 134))
JPEG_QUALITY = 80


def paint_slide(side: int, mpp: float, tumour: bool, rng: np.random.Generator) -> np.ndarray:
    """A round piece of stroma with scattered nuclei; a tumour is a patch of large, dense ones."""
    per_micron = 1 / mpp
    fibres = _clouds(side, 6 * per_micron, rng)
    shades = np.linspace(PALE_STROMA, DARK_STROMA, 256) + rng.normal(0, 4, 3)
    image = shades.clip(0, 255).astype(np.uint8)[fibres]

    nuclei = rng.uniform(0, side, (int((side * mpp) ** 2 / 900), 2))
    _paint_nuclei(image, nuclei, 3 * per_micron, rng)
    if tumour:
        centre, radius = side * rng.uniform(0.38, 0.62, 2), side * rng.uniform(0.02, 0.1)
        crowd = rng.normal(centre, radius / 1.5, (int((radius * mpp) ** 2 / 45), 2))
        _paint_nuclei(image, crowd, 5.5 * per_micron, rng)

    image = cv2.add(cv2.GaussianBlur(image, (3, 3), 0), _clouds(side, 2, rng)[..., None] // _GRAIN)
    tissue = np.zeros((side, side), np.uint8)
    axes = (side * rng.uniform(0.38, 0.48, 2)).astype(int).tolist()
    cv2.ellipse(tissue, (side // 2, side // 2), axes, rng.uniform(0, 180), 0, 360, 1, cv2.FILLED)
    return cv2.copyTo(image, tissue, np.tile(np.array(GLASS, np.uint8), (side, side, 1)))


_GRAIN = np.full(3, 20, np.uint8)


def write_slide(path: Path, image: np.ndarray, mpp: float | None, tile: int = 256) -> None:
    """Save an RGB image as an Aperio-style JPEG pyramid with levels of 1, 1/4 and 1/16."""
    with tifffile.TiffWriter(path) as tiff:
        for shrink in (1, 4, 16):
            size = (image.shape[1] // shrink, image.shape[0] // shrink)
            level = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            write_level(tiff, encode_tiles(level, tile), level.shape, tile, mpp)


def write_level(
    tiff: tifffile.TiffWriter,
    tiles: Iterator[bytes],
    shape: tuple[int, ...],
    tile: int,
    mpp: float | None,
) -> None:
    """Add one level, from JPEG tiles in row order."""
    tiff.write(
        tiles,
        shape=shape,
        dtype=np.uint8,
        tile=(tile, tile),
        compression="jpeg",
        photometric="ycbcr",
        subsampling=(2, 2),
        description="Aperio Image Library\nsynthetic" + (f"|MPP = {mpp}" if mpp else ""),
        metadata=None,
    )


def encode_tiles(image: np.ndarray, tile: int) -> Iterator[bytes]:
    """An RGB image as JPEG tiles in row order."""
    below, right = -image.shape[0] % tile, -image.shape[1] % tile
    padded = cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_REPLICATE)
    bgr = cv2.cvtColor(padded, cv2.COLOR_RGB2BGR)
    for y in range(0, bgr.shape[0], tile):
        for x in range(0, bgr.shape[1], tile):
            pixels = bgr[y : y + tile, x : x + tile]
            yield cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[
                1
            ].tobytes()


def _clouds(side: int, grain: float, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.integers(0, 256, (max(2, int(side / grain)),) * 2, np.uint8)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def _paint_nuclei(
    image: np.ndarray, centres: np.ndarray, radius: float, rng: np.random.Generator
) -> None:
    for centre in centres.astype(int).tolist():
        axes = (radius * rng.uniform(0.6, 1.4, 2)).astype(int).tolist()
        colour = (NUCLEUS + rng.normal(0, 14)).tolist()
        cv2.ellipse(image, centre, axes, rng.uniform(0, 180), 0, 360, colour, cv2.FILLED)
