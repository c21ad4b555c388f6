"""Synthetic inputs for the timings."""

from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch

from milbench.slides.synthetic import encode_tiles, paint_slide, write_level, write_slide
from milbench.training.data import Part, Slide


@cache
def _patch(mpp: float) -> np.ndarray:
    return paint_slide(3600, mpp, True, np.random.default_rng(0))[850:2750, 850:2750]


def tissue(side: int, mpp: float) -> np.ndarray:
    """A square that is all tissue, since glass decodes much faster."""
    return np.ascontiguousarray(np.tile(_patch(mpp), (side // 1900 + 1,) * 2 + (1,))[:side, :side])


def jpeg_slide(folder: Path, side: int, mpp: float, tile: int) -> Path:
    if not (path := folder / f"{side}-{mpp}-{tile}.svs").exists():
        write_slide(path, tissue(side, mpp), mpp, tile)
    return path


def bare_jpeg_slide(folder: Path, side: int, mpp: float) -> Path:
    """Without imagecodecs, tifffile will not call a file JPEG. The readers ignore that tag."""
    tiles, shape = encode_tiles(tissue(side, mpp), 256), (side, side, 3)
    layout: dict[str, Any] = {"tile": (256, 256), "compression": "zlib", "photometric": "ycbcr"}
    tifffile.imwrite(path := folder / f"{side}.tif", tiles, shape=shape, dtype=np.uint8, **layout)
    return path


def jpeg2000_slide(folder: Path, side: int, mpp: float) -> Path:
    tifffile.imwrite(
        path := folder / "jpeg2000.svs",
        tissue(side, mpp),
        tile=(256, 256),
        compression=33005,  # Aperio's JPEG 2000, in RGB
        compressionargs={"level": 38, "codecformat": "j2k", "reversible": False},
        description=f"Aperio Image Library\nsynthetic|MPP = {mpp}",
        metadata=None,
    )
    return path


def repeated_slide(folder: Path, side: int, mpp: float, tile: int = 256) -> Path:
    """A slide of any size, without a pyramid, from a few stored tiles used again and again."""
    if (path := folder / f"repeated-{side}-{mpp}-{tile}.svs").exists():
        return path
    tiles = list(encode_tiles(tissue(7 * tile, mpp), tile))
    count = (-(-side // tile)) ** 2
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        write_level(tiff, islice(cycle(tiles), count), (side, side, 3), tile, mpp)
    return path


def bags(sizes: list[int], width: int, device: str = "cpu") -> Part:
    generator = torch.Generator().manual_seed(0)
    slides = [
        Slide(str(index), torch.randn(size, width, generator=generator).to(device))
        for index, size in enumerate(sizes)
    ]
    return Part(slides, torch.eye(2, device=device)[torch.arange(len(sizes)) % 2])


def musk_sizes(count: int) -> list[int]:
    """Like MUSK1's bags: mostly 2 to 8 instances, about 5 on average, and up to 40."""
    usual = np.random.default_rng(0).choice(
        [2, 3, 4, 5, 8], count - 3, p=[0.35, 0.05, 0.35, 0.08, 0.17]
    )
    return [*usual.tolist(), 16, 32, 40]
