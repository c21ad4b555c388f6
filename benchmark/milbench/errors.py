"""The ways in which input can be wrong, and helpers for saying so."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import accumulate

LONGEST_LIST = 500  # characters; slide ids can have 60
# Terminals obey these, and XML forbids most of them.
CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class Refusal(Exception):
    """Input that no work should start on. Each problem names its place and its remedy."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(map(printable, problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n".join(self.problems)


class SlideError(Exception):
    """One slide or feature file cannot be used. The others go on."""


class Halt(Exception):
    """Work has begun and cannot go on, for a reason that no slide or run is to blame for."""


class Poisoned(Halt):
    """This process can do no more work, but another could."""


def gpu_has_failed(error: BaseException) -> bool:
    """After a fault on the card, every later call to it fails too."""
    return type(error).__name__ == "AcceleratorError"  # torch's, which need not be imported


def disk_is_full(error: BaseException | None) -> bool:
    # h5py, safetensors, polars and SQLite each wrap the system's error in a type of their own.
    signs = ("No space left on device", "Disk quota exceeded", "database or disk is full")
    if error is None:
        return False
    return any(sign in str(error) for sign in signs) or disk_is_full(error.__context__)


class Problems:
    """Gathers problems, so that users learn of all of them at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, problem: str) -> None:
        if problem not in self.found:
            self.found.append(problem)

    @contextmanager
    def gather(self, where: str = "") -> Iterator[None]:
        """Keep the problems of a refusal inside the block, and go on after it."""
        try:
            yield
        except Refusal as refusal:
            for problem in refusal.problems:
                self.add(f"{where}: {problem}" if where else problem)

    def refuse_if_any(self) -> None:
        if self.found:
            raise Refusal(*self.found)


def some(items: Iterable[object], limit: int = 12, between: str = ", ") -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    fitting = sum(total <= LONGEST_LIST for total in accumulate(map(len, names[:limit])))
    limit = min(limit, max(3, fitting))
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return between.join(names[:limit]) + more


def printable(text: str) -> str:
    """With control characters spelt out, as in `\\x1b`."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid choice, or with the choices if none is near."""
    folded = {choice.casefold(): choice for choice in choices}
    wanted = str(word).casefold()
    begun = [choice for choice in folded if wanted and choice.startswith(wanted)]
    if near := get_close_matches(wanted, folded, n=1) or begun:
        return f"Did you mean '{folded[near[0]]}'?"
    return f"Choose from: {some(folded.values(), 20)}." if folded else "It takes no options."


def describe(error: BaseException) -> str:
    """An exception in one line."""
    text = " ".join(str(error).split())[:400]
    return (
        text
        if isinstance(error, SlideError | Refusal | Halt)
        else f"{type(error).__name__}: {text}"
    )
