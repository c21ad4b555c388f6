"""Content keys, and the digests of input files."""

import hashlib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from milbench.options import keyed_options


def content_key(*parts: object) -> str:
    """A hash of plain values, settings and components. A path stands for its file's contents."""
    text = json.dumps(parts, sort_keys=True, default=_identity)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _identity(value: Any) -> object:
    if isinstance(value, Path):
        return file_digest(value)
    return value.identity if hasattr(value, "identity") else keyed(value)


def keyed(settings: Any, **replaced: object) -> dict[str, Any]:
    """What a key holds of a dataclass, with some of its fields replaced."""
    values = {each.name: getattr(settings, each.name) for each in fields(settings)}
    return keyed_options(type(settings), values) | replaced


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for part in parts_of(path):
        with part.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def parts_of(path: Path) -> list[Path]:
    if path.is_dir():  # a DICOM slide
        return _files_below(path)
    if path.suffix.lower() in (".vms", ".vmu"):  # Hamamatsu's INI file names its images
        lines = path.read_text(errors="replace").splitlines()
        named = {line.partition("=")[2].strip() for line in lines} - {path.name}
        return [path, *sorted(part for part in path.parent.iterdir() if part.name in named)]
    # MIRAX and Olympus slides keep their pixels in a folder beside the file that names them.
    beside = {".mrxs": path.stem, ".vsi": f"_{path.stem}_"}.get(path.suffix.lower())
    return [path, *_files_below(path.with_name(beside))] if beside else [path]


def _files_below(folder: Path) -> list[Path]:
    return sorted(part for part in folder.rglob("[!.]*") if part.is_file())


def size_of(path: Path) -> int:
    return sum(part.stat().st_size for part in parts_of(path))
