"""Opens the kinds of file that hold features, as named arrays, and never runs code from them."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from milbench.errors import SlideError, some
from milbench.features import old_torch_files
from milbench.features.tile_files import open_h5

H5_SUFFIXES = (".h5", ".hdf5")
_LOADING = threading.Lock()  # torch has one list of safe globals for the whole process


@contextmanager
def open_arrays(path: Path, name: str = "features") -> Iterator[Mapping[str, Any]]:
    """Lazy where the format allows. A file of one bare array gives it under `name`."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        yield {name: np.load(path, mmap_mode="r", allow_pickle=False)}
    elif suffix == ".csv":
        yield {name: _table(path)}
    elif suffix in (".pt", ".pth"):
        yield _pickled(path, name)
    else:
        with open_h5(path) as file:
            yield file


def _table(path: Path) -> np.ndarray:
    """DSMIL's: a row per tile, under the header 0, 1, 2, …"""
    import polars as pl

    try:
        header = pl.scan_csv(path, infer_schema=False, glob=False).collect_schema().names()
        # Without this header, a first row or an index column would be taken for something else.
        if header != [str(column) for column in range(len(header))]:
            raise SlideError(
                f"{path.name} must have a column per feature, headed 0, 1, 2, …, as DSMIL writes "
                f"it. Its header is: {some(map(repr, header), 4)}."
            )
        return pl.read_csv(path, schema=dict.fromkeys(header, pl.Float32), glob=False).to_numpy()
    except pl.exceptions.PolarsError as error:
        raise ValueError(str(error).partition("\n")[0]) from error


class _Recorded:
    """Stands in for NumPy's classes in a pickle, and only keeps what it is given.

    The real ones would let a file make an array of objects from raw bytes, which are pointers.
    """

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _RecordedArray(_Recorded):
    def numpy(self) -> np.ndarray:
        _, shape, kind, fortran, data = self.state
        dtype = np.dtype(kind.state[1] + kind.arguments[0])
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


_STAND_INS: list[Any] = [
    (_RecordedArray, "numpy._core.multiarray._reconstruct"),
    (_RecordedArray, "numpy.core.multiarray._reconstruct"),  # written with NumPy 1
    (_Recorded, "numpy.ndarray"),
    (_Recorded, "numpy.dtype"),
    (lambda: b"", "builtins.bytes"),  # the contents of an empty array
]


def _pickled(path: Path, name: str) -> dict[str, np.ndarray | None]:
    """Arrays under other names are only listed."""
    try:
        if old_torch_files.is_old(path):
            loaded = old_torch_files.load(path, {name: each for each, name in _STAND_INS})
        else:
            with _LOADING, torch.serialization.safe_globals(_STAND_INS):
                loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {
            str(key): _as_array(value) if key in (name, "feats", "coords") else None
            for key, value in (loaded if isinstance(loaded, dict) else {name: loaded}).items()
            if isinstance(value, torch.Tensor | _RecordedArray)
        }
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # unpickling arbitrary bytes can raise anything
        raise SlideError(
            f"{path.name} is damaged, or could run code if loaded: it holds more than arrays, or "
            "has another `pickle_protocol` than torch's own. Save it as a plain tensor, .npy "
            "or .h5."
        ) from error


def _as_array(value: torch.Tensor | _RecordedArray) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).detach()
    return value.numpy()
