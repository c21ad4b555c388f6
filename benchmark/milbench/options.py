"""Options are keyword-only parameters, declared once, on the class that uses them.

The study file is checked against these signatures, and `milbench list` prints them.
"""

import inspect
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin


@dataclass(frozen=True)
class Option:
    """Help and bounds for a parameter: `width: Annotated[int, Option("...", ge=1)] = 500`."""

    help: str = ""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None


@dataclass(frozen=True)
class Declared:
    """One option of a class."""

    type: Any
    default: Any
    option: Option

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty


def declared_options(owner: type) -> dict[str, Declared]:
    """The keyword-only parameters of a class's constructor."""
    declared = {}
    for name, parameter in inspect.signature(owner, eval_str=True).parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        option = next((note for note in notes if isinstance(note, Option)), Option())
        declared[name] = Declared(kind, parameter.default, option)
    return declared
