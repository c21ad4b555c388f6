"""Matches slide ids to the files in a folder."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from milbench.errors import Refusal, count, some
from milbench.slides.naming import (
    PICTURE_SUFFIXES,
    SCANNER_SUFFIXES,
    UNREAD_SUFFIXES,
    companion_folder,
)
from milbench.storage import OutputFolder

SLIDE_SUFFIXES = (*SCANNER_SUFFIXES, *PICTURE_SUFFIXES)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".pth", ".npy", ".csv")
SIDECAR_SUFFIXES = (".xml", ".json", ".geojson", ".txt", ".ndpa", ".annotations", ".qpdata", ".md5")
EXTENSION = re.compile(r"\.[a-z][a-z\d]{2,7}$")
OWKIN_FILE = "features.npy"
# What CLAM, TRIDENT and torchmil keep beside the tiles' features, under the same names.
BY_PRODUCTS = re.compile(r"patches|coords|masks|(patch_|inst_)?labels|slide_features_.*")

Files = dict[str, list[Path]]


def slide_id(name: str) -> str:
    """A table's entry or a file's name, without folders or a known extension. Other dots stay."""
    name = unicodedata.normalize("NFC", name)  # macOS stores accents as separate characters
    *folders, name = re.split(r"[/\\]", name.rstrip("/\\") or name)
    if name == OWKIN_FILE and folders:
        name = folders[-1]
    for suffixes in (FEATURE_SUFFIXES, PICTURE_SUFFIXES, SCANNER_SUFFIXES):  # as in `a.svs.h5`
        name = _without(name, suffixes)
    return name


def bare_id(name: str) -> str:
    """Also without the extension of a format that is not read."""
    return _without(name, UNREAD_SUFFIXES)


def matching_names(ids: Collection[str], on_disk: Collection[str]) -> dict[str, str]:
    """New names for the ids and files that match only once one of them loses its extension.

    An ending is an extension if it is a known format's, or if it looks like one and recurs.
    """
    rows, spare = set(ids) - set(on_disk), set(on_disk) - set(ids)
    endings = Counter(found[0] for name in rows | spare if (found := EXTENSION.search(name)))
    suffixes = (*UNREAD_SUFFIXES, *(ending for ending, uses in endings.items() if uses > 1))
    names: dict[str, str] = {}
    for own, others in ((rows, spare), (spare, rows)):
        stems = {name: _without(name, suffixes) for name in own}
        uses = Counter(stems.values())
        names |= {name: stem for name, stem in stems.items() if stem in others and uses[stem] == 1}
    return names


def unread_slides(folder: Path, ids: Iterable[str]) -> dict[str, Path]:
    """For slides without a file that can be read, any other file that bears their name."""
    known = (*SLIDE_SUFFIXES, ".dcm", *FEATURE_SUFFIXES, *SIDECAR_SUFFIXES)
    others = {
        unicodedata.normalize("NFC", name): path
        for path in _walk(folder)
        if path.suffix and not _ends(path, known)
        for name in (path.name, path.stem)
    }
    return {name: others[name] for name in ids if name in others}


def not_read(paths: Iterable[Path]) -> str:
    return (
        f"The format of {some(path.name for path in paths)} is not read. Convert such slides to "
        "pyramidal TIFF or SVS, as the scanner's software can, or give their `features`."
    )


def refuse_unread(folder: Path) -> None:
    """For a folder in which no slide was found."""
    if unread := [path for path in _walk(folder) if _ends(path, UNREAD_SUFFIXES)]:
        raise Refusal(f"the folder {folder} holds no slide that can be used. {not_read(unread)}")


def files_by_id(folder: Path, suffixes: tuple[str, ...]) -> Files:
    """The files at any depth below a folder that end in one of `suffixes`, as in `a.svs.xml`."""
    paths = (path for path in _walk(folder) if _ends(path, suffixes))
    return _grouped(((_without(path.name, suffixes), path) for path in paths), folder, suffixes)


def slide_files(folder: Path) -> Files:
    """A folder of DICOM files is one slide. A picture named like a slide is its thumbnail."""
    suffixes = (*SLIDE_SUFFIXES, ".dcm")
    paths = dict.fromkeys(
        path.parent if _ends(path, (".dcm",)) else path
        for path in _walk(folder)
        if _ends(path, suffixes)
    )
    if not paths:
        refuse_unread(folder)
    found = _grouped(((path.name, path) for path in paths), folder, suffixes)
    return {
        name: [path for path in twins if not _ends(path, PICTURE_SUFFIXES)] or twins
        for name, twins in found.items()
    }


def feature_files(folder: Path, tables: Iterable[Path] = ()) -> Files:
    """Features as other tools lay them out. None of `tables` is taken for DSMIL's CSV features."""
    paths = [path for path in _walk(folder) if _ends(path, FEATURE_SUFFIXES)]
    own = {table.resolve() for table in tables}
    paths = [path for path in paths if not _ends(path, (".csv",))] or [
        path for path in paths if path.resolve() not in own
    ]
    owkin = {path.parent for path in paths if path.name == OWKIN_FILE}
    paths = [path for path in paths if path.name == OWKIN_FILE or path.parent not in owkin]
    paths = [
        path
        for path in paths
        if not any(map(BY_PRODUCTS.fullmatch, path.parts[len(folder.parts) : -1][-1:]))
    ] or paths
    found = _grouped(((path.as_posix(), path) for path in paths), folder, FEATURE_SUFFIXES)
    return {name: [p for p in twins if not _has_h5_twin(p, twins)] for name, twins in found.items()}


def check_one_each(found: Files, wanted: Iterable[str]) -> None:
    if not (twins := [found[name] for name in wanted if len(found.get(name, [])) > 1]):
        return
    named = some((" and ".join(map(str, paths)) for paths in twins), 3)
    folders = sorted({path.parent for paths in twins for path in paths})
    choices = f": {some(folders, 8, ' or ')}" if 1 < len(folders) <= len(twins) else ""
    raise Refusal(
        f"{count(len(twins), 'slide')} with more than one file, such as {named}. "
        f"Remove the copies, or name a folder that holds one of each{choices}."
    )


def _has_h5_twin(path: Path, twins: list[Path]) -> bool:
    """CLAM writes each slide twice, and only the .h5 has coordinates."""
    home = path.parent.with_name("h5_files") if path.parent.name == "pt_files" else path.parent
    return path.suffix == ".pt" and home / f"{path.stem}.h5" in twins


def _grouped(named: Iterable[tuple[str, Path]], folder: Path, suffixes: tuple[str, ...]) -> Files:
    found = defaultdict(list)
    for name, path in named:
        # A name that is not UTF-8 matches no row, but has to be shown.
        found[slide_id(os.fsencode(name).decode(errors="replace"))].append(path)
    if not found:
        raise Refusal(f"the folder {folder} holds no file that ends in {', '.join(suffixes)}.")
    return dict(found)


def _walk(folder: Path) -> Iterator[Path]:
    """Each visible file, once, however links lead to its folder. Our results are passed over."""
    if not folder.is_dir():
        if folder.exists():
            raise Refusal(f"{folder} is a file. Name a folder with a file for each slide.")
        raise Refusal(f"the folder {folder} does not exist.")
    seen = set(folder.resolve().parents)
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        if (output := OutputFolder(Path(parent))).store.name in folders and output.is_ours:
            folders[:] = set(folders) - output.own_names
            names[:] = set(names) - output.own_names
        companions = {companion_folder(Path(name)) for name in names}
        folders[:] = sorted(name for name in set(folders) - companions if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _ends(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def _without(name: str, suffixes: tuple[str, ...]) -> str:
    longest = max((len(suffix) for suffix in suffixes if name.lower().endswith(suffix)), default=0)
    return name[:-longest] or name
