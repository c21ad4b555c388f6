"""Options are keyword-only parameters, declared once, on the class that uses them.

The study file is checked against these signatures, and `milbench list` prints them.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from milbench import first_release


@dataclass(frozen=True)
class Option:
    """Help and bounds for a parameter: `width: Annotated[int, Option("...", ge=1)] = 500`."""

    help: str = ""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    before: Any = inspect.Parameter.empty
    """What gives the behaviour from before the option existed, if the default does not."""


@dataclass(frozen=True)
class Declared:
    """One option of a class."""

    type: Any
    default: Any
    option: Option

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def old(self) -> Any:
        """The value that gives the behaviour from before the option existed."""
        return self.default if self.option.before is inspect.Parameter.empty else self.option.before


def declared_options(owner: type) -> Mapping[str, Declared]:
    """The keyword-only parameters of a class's constructor."""
    return _declared_options(owner)


@cache
def _declared_options(owner: Any) -> Mapping[str, Declared]:
    declared = {}
    for name, parameter in parameters_of(owner).items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        hint = _resolved(parameter.annotation, owner)
        kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        option = next((note for note in notes if isinstance(note, Option)), Option())
        declared[name] = Declared(kind, parameter.default, option)
    return declared


def keyed_options(owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a key holds. An option that is left at its old behaviour is not among them,
    so that adding one changes no key."""
    always = first_release.OPTIONS.get(getattr(owner, "name", owner.__name__), "").split()
    old = {name: each.old for name, each in declared_options(owner).items() if name not in always}
    return {name: value for name, value in values.items() if name not in old or value != old[name]}


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Their annotations may name what is imported only for a type checker."""
    if sys.version_info < (3, 14):
        return inspect.signature(function).parameters
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def _resolved(annotation: Any, owner: Any) -> Any:
    """An option whose type is unknown at run time takes any value."""
    if annotation is inspect.Parameter.empty:
        return Any
    # A path has to be known for one, because its file's contents go into the keys.
    names = {"Path": Path} | getattr(inspect.unwrap(owner.__init__), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"option": annotation})
    try:
        return get_type_hints(holder, names, names, include_extras=True)["option"]
    except NameError:
        return Any
