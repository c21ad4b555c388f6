"""The source of a user's own class. It is read once, and every process runs those very bytes."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import NamedTuple

IMPORTERS = ("import_module", "__import__")
NEVER_ON_IMPORT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
ANY_MODULE = "*"


class Module(NamedTuple):
    path: Path
    text: bytes


def read_modules(name: str, root: Path) -> dict[str, Module]:
    """A module in the folder `root`, and all there that it may import, at once or later."""
    found: dict[str, Module] = {}
    waiting, seen = [name], set()
    while waiting:
        if (name := waiting.pop()) in seen or not name:
            continue
        seen.add(name)
        waiting += _every_module(root) if name == ANY_MODULE else [name.rpartition(".")[0]]
        if path := _file_of(name, root):
            found[name] = Module(path, path.read_bytes())
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            with suppress(SyntaxError, ValueError):  # importing it says so, if it comes to that
                waiting += _imported(ast.parse(found[name].text), package)
    return found


def pin(modules: Mapping[str, Module]) -> None:
    """From now on, importing one of these runs its text, whatever its file holds by then."""
    if not modules.items() <= _PINNED.modules.items():
        for name in modules:  # all of them, since each holds on to what it has imported
            sys.modules.pop(name, None)
        _PINNED.modules |= modules
        if _PINNED not in sys.meta_path:
            sys.meta_path.insert(0, _PINNED)


def unpin() -> None:
    """Another study may have modules of the same names, or lack them."""
    for name in _PINNED.modules:
        sys.modules.pop(name, None)
    _PINNED.modules.clear()


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        if (module := self.modules.get(fullname)) is None:
            return None
        return spec_from_file_location(fullname, module.path, loader=_Loader(fullname, module))


class _Loader(SourceFileLoader):
    """`__file__` stays the user's own, so that a module finds the data beside it."""

    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, str(module.path))
        self._text = module.text

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._text, self.path)


_PINNED = _Finder()


def _file_of(name: str, root: Path) -> Path | None:
    parts = name.split(".")
    if parts[0] in {"milbench", "__main__", *sys.stdlib_module_names}:
        return None
    place = root.joinpath(*parts)
    files = place / "__init__.py", place.with_name(f"{place.name}.py")
    return next(filter(Path.is_file, files), None)


def _every_module(folder: Path, package: str = "") -> Iterator[str]:
    yield from (package + file.stem for file in folder.glob("*.py") if file.stem != "__init__")
    for inner in (file.parent for file in folder.glob("*/__init__.py")):
        yield package + inner.name
        yield from _every_module(inner, f"{package}{inner.name}.")


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    """The names that may be modules. A name that is computed could be any."""
    children = ast.iter_child_nodes(node)
    match node:
        case ast.Import(names):
            yield from (each.name for each in names)
        case ast.ImportFrom(module, names, level):
            with suppress(ImportError):
                parent = resolve_name("." * level + (module or ""), package)
                yield from (f"{parent}.{each.name}" for each in names)
        case ast.Call(ast.Name(called) | ast.Attribute(attr=called), given) if called in IMPORTERS:
            match given:
                case [ast.Constant(str(name)), *_] if not name.startswith("."):
                    yield name
                case _:
                    yield ANY_MODULE
        case ast.If(test, orelse=otherwise) if ast.unparse(test) in NEVER_ON_IMPORT:
            children = iter(otherwise)
    for child in children:
        yield from _imported(child, package)
