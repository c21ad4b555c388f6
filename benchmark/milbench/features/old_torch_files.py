"""Reads what `torch.save` wrote before it used zip files, without running code from it.

torch itself now opens these only by running their pickles. Such a file is five pickles (a magic
number, a version, the system, the object and its storages' keys), and then each storage's length
and bytes.
"""

import pickle
import tempfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
HEADER_PICKLES, LENGTH_BYTES = 3, 8
KINDS = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def is_old(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(pickle.PROTO) and MAGIC in start


def load(path: Path, stand_ins: Mapping[str, Any]) -> Any:
    """The file may name tensors, plain containers and the `stand_ins`, and nothing else."""
    with path.open("rb") as file:
        for _ in range(HEADER_PICKLES):
            _Unpickler(file, {}).load()
        reader = _Unpickler(file, _ALLOWED | dict(stand_ins), room=path.stat().st_size)
        loaded = reader.load()
        for key in _Unpickler(file, {}).load():
            file.seek(LENGTH_BYTES, 1)
            raw = reader.storages.pop(key).view(torch.uint8).numpy()
            if file.readinto(raw.data) < len(raw):
                raise EOFError("it ends early")
    if reader.storages:
        raise EOFError("it lacks some of its tensors")
    return loaded


@contextmanager
def loadable(checkpoint: Path) -> Iterator[str]:
    """The checkpoint, or else a copy of it in the present format, for a library to load."""
    if not is_old(checkpoint):
        yield str(checkpoint)
        return
    with tempfile.NamedTemporaryFile(suffix=".pt") as copy:
        torch.save(load(checkpoint, {"argparse.Namespace": Namespace}), copy.name)
        yield copy.name


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, allowed: Mapping[str, Any], room: int = 0) -> None:
        super().__init__(file, encoding="latin1")
        self._allowed, self._room = allowed, room
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (
            found := self._allowed.get(f"{module.replace('__builtin__', 'builtins')}.{name}")
        ) is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed with weights_only")
        return found

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, _, length, view = saved
        if key not in self.storages:
            self._room -= length * dtype.itemsize
            if self._room < 0:
                raise EOFError("it ends early")
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])


def _tensor(storage: Tensor, offset: int, size: Any, stride: Any, *_: object) -> Tensor:
    return torch.as_strided(storage, size, stride, storage.storage_offset() + offset)


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{
        f"{module}.{kind}Storage": dtype
        for module in ("torch", "torch.cuda")
        for kind, dtype in KINDS.items()
    },
}
