"""Checks a part of a study file against the options that a class declares."""

import dataclasses
import os
from contextlib import suppress
from datetime import date
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from milbench.errors import Problems, Refusal, describe, suggest
from milbench.options import Declared, Option, declared_options
from milbench.storage import refuse_url


class Reader:
    """Reads what it can and notes the rest, so that one pass finds every problem."""

    def __init__(self, folder: Path, problems: Problems) -> None:
        self.folder = folder
        self.problems = problems

    def mapping(self, given: object, where: str) -> dict[str, Any]:
        if isinstance(given, dict):
            return {str(key): value for key, value in given.items()}
        if given is not None:
            self.problems.add(f"{where}: expected `key: value` pairs, but found {_shown(given)}.")
        return {}

    def known_keys(self, given: dict[str, Any], valid: list[str], where: str) -> None:
        for key in given:
            if key not in valid:
                self.problems.add(f"{where}: unknown key '{key}'. {suggest(key, valid)}")

    def options(self, owner: type, given: dict[str, Any], where: str) -> dict[str, Any]:
        """The valid values in `given` of the options that `owner` declares."""
        values = {}
        for name, declared in declared_options(owner).items():
            if name in given:
                with self.problems.gather(f"{where}.{name}" if where else name):
                    values[name] = self.value(declared, given[name], f"{where}.{name}")
            elif declared.required:
                self.problems.add(f"{where}: '{name}' is required ({declared.option.help}).")
        return values

    def section[T](self, owner: type[T], given: object, where: str) -> T | None:
        """An instance of a settings class, or None if the section has a problem."""
        before = len(self.problems.found)
        mapping = self.mapping(given, where)
        if len(self.problems.found) > before:
            return None
        self.known_keys(mapping, list(declared_options(owner)), where)
        values = self.options(owner, mapping, where)
        if len(self.problems.found) == before:
            with self.problems.gather(where):
                return owner(**values)
        return None

    def value(self, declared: Declared, given: object, where: str = "") -> Any:
        """Raises a Refusal unless `given` is valid for the option."""
        kinds = (declared.type, *get_args(declared.type))
        if given is None and declared.default is None:
            return None
        for kind in kinds:
            if is_section(kind):
                return self.section(kind, given, where)
            if get_origin(kind) is dict and is_section(each := get_args(kind)[1]):
                entries = self.mapping(given, where).items()
                return {key: self.section(each, entry, f"{where}.{key}") for key, entry in entries}
        if isinstance(given, int | float | date) and (str in kinds or Path in kinds):
            given = str(given)  # YAML reads `positive: 1` as a number, and 2024-01-31 as a date
        if isinstance(given, bool) and (int in kinds or float in kinds):
            raise Refusal(f"expected a number, but found {_shown(given)}.")
        if given == "" and Path in kinds:
            raise Refusal("expected a path, but found nothing.")
        if isinstance(given, str) and list[str] in kinds and str not in kinds:
            given = [given]
        if isinstance(given, list) and list[str] in kinds:
            given = [str(item) if isinstance(item, int | float) else item for item in given]
        try:
            value = _adapter(declared.type, declared.option).validate_python(given)
        except ValidationError as error:
            expected = error.errors()[0]["msg"].removeprefix("Input ")
            raise Refusal(f"{expected}, but is {_shown(given)}.") from error
        return self._path(value) if isinstance(value, Path) else value

    def _path(self, given: Path) -> Path:
        """Whether it has to exist is for its user to say."""
        refuse_url(given)
        path = self.folder / os.path.expanduser(given)  # Path's own raises on a name like `~old`
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                path.stat()
        except (OSError, ValueError) as error:
            raise Refusal(f"this path cannot be used ({describe(error)})") from error
        return path


def is_section(kind: object) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


@cache
def _adapter(kind: Any, option: Option) -> TypeAdapter[Any]:
    bounds = Field(ge=option.ge, gt=option.gt, le=option.le, lt=option.lt)
    config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(Annotated[kind, bounds], config=config)


def _shown(value: object) -> str:
    if isinstance(value, list | dict):  # YAML aliases can make one that is too large to print
        return "a list" if isinstance(value, list) else "a mapping"
    return "empty" if value is None else repr(value)[:80]
