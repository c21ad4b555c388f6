"""Feature files: HDF5 in TRIDENT's shape, laid out so that they can be mapped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from milbench.errors import SlideError
from milbench.features.tile_files import create_h5, open_h5, read_tiles, write_coords
from milbench.grid import is_on_grid
from milbench.slides.tiling import Tiles
from milbench.storage import intact, sealed

POSITIONS = frozenset({"coordinates", "grid"})


@dataclass(frozen=True)
class FeatureHeader:
    tiles: int
    width: int
    offers: frozenset[str]
    """Of "coordinates" and "grid"."""
    mpp: float | None = None
    encoder: str | None = None
    made_by: str | None = None
    """A key of the tiles' scale, the stain and the encoder, if milbench embedded them."""
    damaged: int = 0


def offered_by(coords: np.ndarray | None) -> frozenset[str]:
    if coords is None:
        return frozenset()
    return (
        POSITIONS if is_on_grid(torch.tensor(coords, dtype=torch.int64)) else POSITIONS - {"grid"}
    )


def write_features(
    path: Path,
    batches: Iterable[np.ndarray],
    count: int,
    place: Tiles | np.ndarray | None,
    notes: Mapping[str, str],
) -> None:
    """Stream `count` rows to a file, with the sums from which any split can be standardised."""
    with sealed(path) as temporary:
        _write(temporary, batches, count, place, notes)


def write_embedded(
    path: Path,
    batches: Iterable[np.ndarray],
    tiles: Tiles,
    when_read: Callable[[], Tiles],
    notes: Mapping[str, str],
) -> None:
    """`when_read` gives the tiles with those that turned out corrupt, which are then left out."""
    with sealed(path) as temporary:
        _write(temporary, batches, len(tiles.coords), tiles, notes)
        if lost := set((found := when_read()).damaged) - set(tiles.damaged):
            rows = [at for at, (x, y) in enumerate(tiles.coords.tolist()) if (x, y) not in lost]
            features = map_features(temporary)[0].numpy()[rows]
            _write(
                temporary, [features], len(rows), replace(found, coords=tiles.coords[rows]), notes
            )


def _write(
    path: Path,
    batches: Iterable[np.ndarray],
    count: int,
    place: Tiles | np.ndarray | None,
    notes: Mapping[str, str],
) -> None:
    with create_h5(path) as file:
        written = 0
        for batch in batches:
            if not written:
                features = file.create_dataset("features", (count, batch.shape[1]), batch.dtype)
                sums = np.zeros((2, batch.shape[1]))
            features[written : written + len(batch)] = batch
            wide = batch.astype(np.float64)
            sums += wide.sum(0), np.einsum("nd,nd->d", wide, wide)
            written += len(batch)
        if not np.isfinite(sums).all():
            raise SlideError("its features hold NaN or infinite values. Embed the slide again.")
        features.attrs.update(notes)
        file["sums"] = sums
        if isinstance(place, Tiles):
            write_coords(file, place)
        elif place is not None:
            file["coords"] = place
        if place is not None:
            file["coords"].attrs["grid"] = "grid" in offered_by(file["coords"][()])


def write_pooled(slides: Sequence[Path], path: Path) -> None:
    """One bag of several slides' tiles, which have no positions in common."""
    bags = [map_features(slide)[0].numpy() for slide in slides]
    dtype = np.result_type(*bags)
    write_features(path, (bag.astype(dtype) for bag in bags), sum(map(len, bags)), None, {})


def write_subset(whole: Path, path: Path, count: int, seed: int) -> None:
    """A feature file with that many of another's tiles, in their order.

    Which ones depends on nothing but their number, so that a prediction chooses the same.
    """
    features, coords, _ = map_features(whole)
    rows = np.sort(
        np.random.default_rng([seed, len(features)]).choice(
            len(features), min(count, len(features)), replace=False
        )
    )
    place = None if coords is None else coords.numpy()[rows]
    tiles = read_tiles(whole)
    with open_h5(whole) as file:
        notes = dict(file["features"].attrs)
    geometry = replace(tiles, coords=tiles.coords[rows]) if tiles else place
    write_features(path, [features.numpy()[rows]], len(rows), geometry, notes)


def read_header(path: Path) -> FeatureHeader | None:
    """None if the file is absent or damaged, and so has to be computed."""
    if not intact(path):
        return None
    with open_h5(path) as file:
        features = file["features"]
        place = dict(file["coords"].attrs) if "coords" in file else None
        offers = (
            frozenset() if place is None else POSITIONS if place["grid"] else POSITIONS - {"grid"}
        )
        return FeatureHeader(
            features.shape[0],
            features.shape[1],
            offers,
            float(place["mpp"]) if place and "mpp" in place else None,
            features.attrs.get("encoder"),
            features.attrs.get("made_by"),
            len(file.get("damaged", ())),
        )


def read_sums(path: Path) -> tuple[np.ndarray, int]:
    """Of the features and of their squares, (2, width), and the number of tiles."""
    with open_h5(path) as file:
        return file["sums"][()], len(file["features"])


def mean_tile(path: Path) -> np.ndarray:
    sums, tiles = read_sums(path)
    return sums[0] / tiles


def map_features(path: Path) -> tuple[Tensor, Tensor | None, Tensor]:
    """Features, coordinates and sums. All workers of a node share the mapped pages."""
    # Unlike numpy's, torch's map keeps no file descriptor, of which there are often only 1,024.
    raw = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)

    def mapped(dataset: h5py.Dataset) -> Tensor:
        start = dataset.id.get_offset()
        dtype = getattr(torch, dataset.dtype.name)
        return raw[start : start + dataset.nbytes].view(dtype).view(dataset.shape)

    with open_h5(path) as file:
        coords = mapped(file["coords"]) if "coords" in file else None
        return mapped(file["features"]), coords, mapped(file["sums"])
