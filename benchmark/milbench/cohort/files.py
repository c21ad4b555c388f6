"""Matches slide ids to the files in a folder."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path

from milbench.errors import Refusal

SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".tiff", ".tif", ".svs", ".ndpi", ".scn", ".mrxs", ".bif"),
    *(".svslide", ".czi", ".vsi"),
)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".pth", ".npy")


def slide_id(name: str) -> str:
    """A table's entry or a file's name, without a known extension. Other dots are part of it."""
    name = unicodedata.normalize("NFC", name)  # macOS stores accents as separate characters
    for suffixes in (FEATURE_SUFFIXES, SLIDE_SUFFIXES):  # features may be named `a.svs.h5`
        ending = next((suffix for suffix in suffixes if name.lower().endswith(suffix)), "")
        name = name[: len(name) - len(ending)]
    return name


def files_by_id(folder: Path, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
    """The files at any depth below a folder."""
    if not folder.is_dir():
        raise Refusal(f"the folder {folder} does not exist.")
    found = defaultdict(list)
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                found[slide_id(name)].append(Path(parent, name))
    if not found:
        raise Refusal(f"the folder {folder} holds no file that ends in {', '.join(suffixes)}.")
    return dict(found)
