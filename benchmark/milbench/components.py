"""Finds models, augmentations and encoders by name: built in, or `package.module:Class`."""

import hashlib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

from milbench.errors import Refusal, describe, suggest

_BESIDE_STUDIES: set[str] = set()


@dataclass(frozen=True)
class Component[T]:
    """A class with its options, in a form that can be hashed and sent to a worker."""

    reference: str
    options: dict[str, Any] = field(default_factory=dict)
    source_digest: str = ""
    import_root: Path | None = None
    own_files: tuple[Path, ...] = ()
    """Its modules that lie beside the study file."""

    @property
    def type(self) -> type[T]:
        return _import(self.reference, self.import_root)

    @property
    def identity(self) -> list[object]:
        return [self.reference, self.options, self.source_digest]

    def __repr__(self) -> str:
        return f"{self.reference.partition(':')[2]}({self.options or ''})"

    def with_options(self, changes: dict[str, Any]) -> Self:
        return replace(self, options=self.options | changes)

    def build(self, *arguments: object) -> T:
        return self.type(*arguments, **self.options)


def built_in[T](base: type[T]) -> dict[str, type[T]]:
    """The classes with a `name` in the package of `base`, so that adding one takes one file."""
    package = sys.modules[base.__module__.rpartition(".")[0]]
    found = {}
    for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for member in vars(importlib.import_module(info.name)).values():
            if isinstance(member, type) and issubclass(member, base) and "name" in vars(member):
                found[vars(member)["name"]] = member
    return dict(sorted(found.items()))


def find[T](name: str, base: type[T], folder: Path) -> Component[T]:
    """Resolve a name from a study file. A user's module may lie in `folder`, beside that file."""
    if ":" in name:
        return _find_own(name, base, folder)
    choices = built_in(base)
    if (chosen := choices.get(name.casefold())) is None:
        raise Refusal(f"unknown {base.__name__.lower()} '{name}'. {suggest(name, choices)}")
    return Component(f"{chosen.__module__}:{chosen.__name__}")


def reference_to[T](reference: str, base: type[T]) -> Component[T]:
    """One of milbench's own classes, as a stored file names it. Nothing else is imported."""
    package = base.__module__.rpartition(".")[0]
    with suppress(ImportError, AttributeError, TypeError):
        if reference.startswith(f"{package}.") and issubclass(_import(reference, None), base):
            return Component(reference)
    raise Refusal(f"this milbench has no {base.__name__.lower()} {reference}. Upgrade it.")


def _find_own[T](reference: str, base: type[T], folder: Path) -> Component[T]:
    top = reference.partition(":")[0].partition(".")[0]
    importlib.invalidate_caches()
    beside = PathFinder.find_spec(top, [str(folder)]) is not None
    # Afresh, so that what is loaded from the folder is what this class needs, as it is now.
    for stale in _BESIDE_STUDIES & sys.modules.keys():
        del sys.modules[stale]
    earlier = set(sys.modules)
    try:
        own = _import(reference, folder if beside else None)
    except Exception as error:  # the user's module can raise anything
        raise Refusal(
            f"cannot import '{reference}' ({describe(error)}). Write it as package.module:Class, "
            "with the module installed or beside the study file."
        ) from error
    helpers = _modules_in(folder, sys.modules.keys() - earlier)
    _BESIDE_STUDIES.update(helpers)
    if not (isinstance(own, type) and issubclass(own, base)) or top == "__main__":
        raise Refusal(
            f"'{reference}' must be a subclass of {base.__module__}.{base.__name__}, "
            "in a module that workers can import."
        )
    sources = {
        ancestor.__module__: inspect.getfile(ancestor)
        for ancestor in own.__mro__
        if ancestor.__module__.partition(".")[0] not in {"builtins", "torch", "milbench"}
    } | helpers
    digest = hashlib.sha256()
    for _, file in sorted(sources.items()):
        digest.update(Path(file).read_bytes())
    root = folder if beside else Path(inspect.getfile(own)).parents[_depth(own)]
    return Component(
        reference,
        source_digest=digest.hexdigest(),
        import_root=root,
        own_files=tuple(map(Path, helpers.values())),
    )


def _modules_in(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The file of each of these modules that was imported from the folder itself."""
    files = {name: getattr(sys.modules[name], "__file__", None) or "" for name in names}
    tops = {name: folder / name.partition(".")[0] for name in files}
    return {
        name: file
        for name, file in files.items()
        if Path(file).is_relative_to(tops[name]) or Path(file) == tops[name].with_suffix(".py")
    }


def _depth(own: type) -> int:
    """How many folders lie between a class's file and the entry of `sys.path` that holds it."""
    return own.__module__.count(".") + hasattr(sys.modules[own.__module__], "__path__")


def _import(reference: str, root: Path | None) -> Any:
    module, _, name = reference.partition(":")
    if root is not None and module not in sys.modules:
        sys.path.insert(0, str(root))
    return getattr(importlib.import_module(module), name)
