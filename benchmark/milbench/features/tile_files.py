"""Tile positions as HDF5, in TRIDENT's shape. Feature files hold the same `coords`."""

import os
from pathlib import Path

import h5py
import numpy as np

from milbench.slides.tiling import Tiles
from milbench.storage import intact, sealed

FORMAT = 1
EXTENT = ("level0_width", "level0_height")


def write_tiles(path: Path, tiles: Tiles, node: str) -> None:
    with sealed(path) as temporary, create_h5(temporary) as file:
        write_coords(file, tiles)
        file["coords"].attrs["node"] = node


def read_tiles(path: Path) -> Tiles | None:
    """None if the file is absent or damaged, and so has to be computed."""
    return geometry(path) if intact(path) else None


def geometry(path: Path) -> Tiles | None:
    """Of any of our files, also one that has lost its checksum on the way to another study."""
    try:
        with open_h5(path) as file:
            attrs = dict(file["coords"].attrs)
            extent = [int(attrs[key]) for key in EXTENT if key in attrs]
            x, y = map(int, attrs["scan_offset"])
            return Tiles(
                file["coords"][()],
                int(attrs["patch_size_level0"]),
                int(attrs["patch_size"]),
                float(attrs["mpp"]) if "mpp" in attrs else None,
                (extent[0], extent[1]) if extent else None,
                (x, y),
                list(map(tuple, file["damaged"][()].tolist())) if "damaged" in file else (),
                bool(attrs.get("colour_profile")),
                str(attrs.get("corrections", "")),
                tuple(np.asarray(attrs.get("stretch", (1.0, 1.0))).tolist()),
            )
    except (OSError, KeyError):
        return None


def require_tiles(path: Path) -> Tiles:
    if (tiles := read_tiles(path)) is None:
        raise FileNotFoundError(f"this node cannot read {path}")
    return tiles


def write_coords(file: h5py.File, tiles: Tiles) -> None:
    attrs = file.create_dataset("coords", data=tiles.coords, dtype=np.int64).attrs
    attrs.update(patch_size=tiles.size, patch_size_level0=tiles.footprint, scan_offset=tiles.offset)
    attrs.update(colour_profile=tiles.colour_profile, corrections=tiles.corrections)
    attrs.update(zip(EXTENT, tiles.extent or (), strict=False))
    if tiles.mpp:
        magnification = 10 / tiles.mpp  # TRIDENT's unit: 20x is 0.5 µm/px
        attrs.update(mpp=tiles.mpp, target_magnification=round(magnification), overlap=0)
        attrs["level0_magnification"] = round(magnification * tiles.footprint / tiles.size)
    if tiles.stretch != (1, 1):
        attrs["stretch"] = tiles.stretch
    if tiles.damaged:
        file["damaged"] = np.array(tiles.damaged)


def open_h5(path: Path) -> h5py.File:
    # A file is written once, under another name, so the locks that NFS lacks are not needed.
    return h5py.File(path, "r", locking=False)


def create_h5(path: Path) -> h5py.File:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    access.set_alignment(1, 64)
    access.set_sieve_buf_size(0)  # on a full disk, a buffered write fails unseen, and then crashes
    file = h5py.File(h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, fapl=access))
    file.attrs["milbench_format"] = FORMAT
    return file
