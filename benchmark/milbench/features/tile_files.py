"""Tile positions as HDF5, in TRIDENT's shape. Feature files hold the same `coords`."""

from pathlib import Path

import h5py
import numpy as np

from milbench.slides.tiling import Tiles
from milbench.storage import atomic

FORMAT = 1


def write_tiles(path: Path, tiles: Tiles, node: str) -> None:
    with atomic(path) as temporary, create_h5(temporary) as file:
        write_coords(file, tiles)
        file["coords"].attrs["node"] = node


def read_tiles(path: Path) -> Tiles | None:
    """None if the file is absent or damaged, and so has to be computed."""
    try:
        with open_h5(path) as file:
            attrs = file["coords"].attrs
            footprint, size = int(attrs["patch_size_level0"]), int(attrs["patch_size"])
            return Tiles(file["coords"][()], footprint, size, float(attrs["mpp"]))
    except (OSError, KeyError):
        return None


def require_tiles(path: Path) -> Tiles:
    if (tiles := read_tiles(path)) is None:
        raise FileNotFoundError(f"this node cannot read {path}")
    return tiles


def write_coords(file: h5py.File, tiles: Tiles) -> None:
    file.create_dataset("coords", data=tiles.coords, dtype=np.int64).attrs.update(
        patch_size=tiles.size, patch_size_level0=tiles.footprint, mpp=tiles.mpp
    )


def open_h5(path: Path) -> h5py.File:
    # A file is written once, under another name, so the locks that NFS lacks are not needed.
    return h5py.File(path, "r", locking=False)


def create_h5(path: Path) -> h5py.File:
    file = h5py.File(path, "w", locking=False, alignment_threshold=1, alignment_interval=64)
    file.attrs["milbench_format"] = FORMAT
    return file
