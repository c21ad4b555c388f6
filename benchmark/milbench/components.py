"""Finds models, augmentations and encoders by name: built in, or `package.module:Class`."""

import hashlib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from milbench import first_release, own_code
from milbench.errors import Refusal, describe, suggest
from milbench.options import keyed_options
from milbench.own_code import Module

INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Component[T]:
    """A class with its options, in a form that can be hashed and sent to a worker."""

    reference: str
    options: dict[str, Any] = field(default_factory=dict)
    source_digest: str = ""
    """Of a user's own class."""
    import_root: Path | None = None
    modules: Mapping[str, Module] = field(default_factory=dict)
    """The user's own, as they were when they were hashed."""
    beside_study: bool = False

    @classmethod
    def of(cls, kind: "type[T]", /, **options: Any) -> Self:
        return cls(f"{kind.__module__}:{kind.__name__}", options)

    @property
    def type(self) -> type[T]:
        own_code.pin(self.modules)
        module, _, name = self.reference.partition(":")
        if self.import_root is not None and module not in sys.modules:
            sys.path.insert(0, str(self.import_root))
        return getattr(importlib.import_module(module), name)

    @property
    def name(self) -> str:
        """As in a study file."""
        return self.reference if self.source_digest else vars(self.type).get("name", self.reference)

    @property
    def identity(self) -> list[object]:
        """A built-in goes by its name, so that its file may move."""
        options = self.options
        if _is_ours(self.type.__init__):  # else the source says what the options are
            options = keyed_options(next(filter(_is_ours, self.type.__mro__)), options)
        return [first_release.LABELS.get(self.name, self.name), options, self.source_digest]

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
    return Component.of(chosen)


def has_source(component: Component[Any], digest: str) -> bool:
    """Whether a user's class is the one that was stored under this digest."""
    # Of a class that was not beside the study, the first release hashed no helper.
    earlier = None if component.beside_study else _digest(component.type, {})
    return digest in (component.source_digest, earlier)


def _find_own[T](reference: str, base: type[T], folder: Path) -> Component[T]:
    module = reference.partition(":")[0]
    top = module.partition(".")[0]
    importlib.invalidate_caches()
    own_code.unpin()
    try:
        beside = PathFinder.find_spec(top, [str(folder)]) is not None
        root = folder if beside else _root_of(top)
        editable = root is not None and (beside or root.name not in INSTALLED)
        modules = own_code.read_modules(module, root) if root and editable else {}
        found = Component[T](reference, import_root=root, modules=modules, beside_study=beside)
        own = found.type
    except Exception as error:  # the user's module can raise anything
        raise Refusal(
            f"cannot import '{reference}' ({describe(error)}). Write it as package.module:Class, "
            "with the module installed or beside the study file."
        ) from error
    if not (isinstance(own, type) and issubclass(own, base)) or top == "__main__":
        raise Refusal(
            f"'{reference}' must be a subclass of {base.__module__}.{base.__name__}, "
            "in a module that workers can import."
        )
    return replace(found, source_digest=_digest(own, modules))


def _root_of(top: str) -> Path | None:
    """The entry of `sys.path` that holds a top-level module or package."""
    if top == "__main__" or (spec := find_spec(top)) is None:
        return None
    return Path([*(spec.submodule_search_locations or ()), spec.origin or ""][0]).parent


def _digest(own: type, modules: Mapping[str, Module]) -> str:
    """Of these modules, and of the others in which the class and its ancestors are written."""
    texts = {name: module.text for name, module in modules.items()}
    for ancestor in own.__mro__:
        library = ancestor.__module__.partition(".")[0] in {"builtins", "torch", "milbench"}
        if not library and ancestor.__module__ not in texts:
            texts[ancestor.__module__] = Path(inspect.getfile(ancestor)).read_bytes()
    return hashlib.sha256(b"".join(text for _, text in sorted(texts.items()))).hexdigest()


def _is_ours(member: Any) -> bool:
    return getattr(member, "__module__", "").startswith("milbench.")
