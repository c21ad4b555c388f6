"""Reads features that other tools made: `.pt`, `.h5` and `.npy`, one file per slide."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch

from milbench.errors import SlideError, describe, some
from milbench.features import store
from milbench.features.tile_files import open_h5

ROWS_AT_ONCE = 8192


def inspect(path: Path) -> store.FeatureHeader:
    """A file's shape and layout, without reading its features."""
    with _arrays(path) as (features, coords):
        offers = store.offered_by(None if coords is None else np.asarray(coords, np.int64))
        return store.FeatureHeader(features.shape[0], features.shape[1], offers)


def import_features(path: Path, destination: Path) -> None:
    """Copy a file into the store. Half precision stays half; all else becomes float32."""
    with _arrays(path) as (features, coords):
        count = features.shape[0]
        dtype = np.float16 if features.dtype == np.float16 else np.float32
        batches = (
            np.asarray(features[start : start + ROWS_AT_ONCE], dtype)
            for start in range(0, count, ROWS_AT_ONCE)
        )
        place = None if coords is None else np.asarray(coords, np.int64)
        store.write_features(destination, batches, count, place, {})


@contextmanager
def _arrays(path: Path) -> Iterator[tuple[Any, Any]]:
    """Lazy, checked arrays of features and, if the file has them, coordinates."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            yield _checked(path, {"features": np.load(path, mmap_mode="r", allow_pickle=False)})
        elif suffix in (".pt", ".pth"):
            yield _checked(path, _tensors(path))
        else:
            with open_h5(path) as file:
                yield _checked(path, file)
    except (OSError, EOFError, ValueError, RuntimeError) as error:
        raise SlideError(f"cannot read {path.name} ({describe(error)})") from error


def _tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:  # unpickling arbitrary bytes can raise anything
        raise SlideError(
            f"{path.name} is damaged, or holds more than tensors and could run code if loaded. "
            "Save it as a plain tensor, .npy or .h5."
        ) from error
    named = loaded if isinstance(loaded, dict) else {"features": loaded}
    return {
        name: (value.float() if value.dtype is torch.bfloat16 else value).detach().numpy()
        for name, value in named.items()
        if isinstance(value, torch.Tensor)
    }


def _checked(path: Path, arrays: Any) -> tuple[Any, Any]:
    # STAMP names its features `feats`. Its coordinates are in microns, and are left out.
    features = arrays.get("features", arrays.get("feats"))
    coords = arrays.get("coords") if "features" in arrays else None
    if not hasattr(features, "shape"):
        raise SlideError(f"{path.name} has no `features`; it holds: {some(arrays) or 'nothing'}.")
    if 0 in features.shape:
        raise SlideError(f"{path.name} holds no tiles.")
    if len(features.shape) != 2 or features.dtype.kind not in "fiub":
        found = f"{features.dtype} of shape {features.shape}"
        raise SlideError(f"{path.name} must hold numbers of shape (tiles, width), not {found}.")
    if coords is not None and coords.shape != (features.shape[0], 2):
        raise SlideError(f"{path.name} has {features.shape[0]} tiles but coords {coords.shape}.")
    return features, coords
