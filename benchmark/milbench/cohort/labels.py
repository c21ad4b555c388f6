"""Turns the cells of a label column into classes."""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import combinations, islice

from milbench.errors import Refusal, some, suggest

MOST_COMPARED = 100
MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "null", "#n/a", "?", "-", "--", "–", "—"}
    | {"unknown", "missing", "[not available]", "[unknown]", "not available", "not reported"}
    | {".", "n.d.", "not evaluated", "[not evaluated]", "not applicable", "[not applicable]"}
    | {"#ref!", "#div/0!", "#value!", "#name?", "#num!", "#null!"}  # a spreadsheet's errors
)
PLACEHOLDER = re.compile(
    r"(?:(?:data |test )?(?:not|cannot be) (?:available|reported|evaluated|evaluable|applicable"
    r"|assessed|determined|performed|tested|done|specified|stated|recorded|known|collected"
    r"|submitted|provided|allowed to collect)|unknown|missing|unspecified|unavailable|discrepancy"
    r"|no data|pending)(?:[ /|]+|$)"
)
BRACKETED = re.compile(r"(\[[a-z /]+\]\|?)+")  # TCGA's way to say why there is no value
STAGING = re.compile(r"(y?[cp])?[tnmgr]|(stage|grade) ")
GENOTYPE = re.compile(r"(?:([a-hj-z])\W?\1\W?)+")


def fold_label(text: str) -> str:
    """The form under which `Tumor` and `tumor. `, or `1`, `01` and `1.0`, are one class."""
    plain = "".join(
        c for c in unicodedata.normalize("NFKC", text) if c.isprintable() or c.isspace()
    )
    folded = re.sub(r"(?<=\w\w)\.$", "", " ".join(plain.split()).casefold())
    folded = folded.removesuffix(" 00:00:00")  # a workbook's dates are times
    whole = re.fullmatch(r"([-+]?\d+)([.,]0{1,2})?", folded)
    return str(int(whole[1])) if whole else folded


def is_missing(folded: str) -> bool:
    words = folded.replace("_", " ").strip(" '[]()")
    return folded in MISSING or folded == "'--" or bool(words and not PLACEHOLDER.sub("", words))


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """Each folded label with its commonest spelling, in class order."""
    spellings = Counter(labels)
    names: dict[str, str] = {}
    for spelling in sorted(spellings, key=lambda text: (-spellings[text], len(text), text)):
        names.setdefault(fold_label(spelling), " ".join(spelling.split()))
    return dict(sorted(names.items(), key=lambda item: _natural_order(item[0])))


def classes_in(column: Iterable[str]) -> dict[str, str]:
    """The same of a whole column, less missing values. Among plus signs, `-` is a class."""
    names = class_names(column)
    known = {label for label in names if not is_missing(label)}
    known = {label for label in known if not BRACKETED.fullmatch(label)} or known
    # Beside N0 or Stage II, NX and Stage X say that it could not be assessed.
    scales = {scale[1] for label in known if (scale := re.match(r"(\D+?)(\d|(?<= )[iv])", label))}
    known -= {scale + "x" for scale in scales if STAGING.fullmatch(scale)}
    signed = "+" in known or (known and all(label.endswith("+") for label in known))
    return {k: name for k, name in names.items() if k in known or (signed and k == "-")}


def spellings(cells: Iterable[str]) -> list[list[str]]:
    """The ways in which each value is written, of those that have several."""
    written = defaultdict(set)
    for cell in cells:
        written[fold_label(cell)].add(" ".join(cell.split()))
    return sorted(sorted(ways) for ways in written.values() if len(ways) > 1)


def listed(alike: Iterable[Iterable[str]]) -> str:
    return some((" = ".join(f"'{way}'" for way in ways) for ways in alike), 5, "; ")


def case_may_matter(ways: list[str]) -> bool:
    """It does not in `Tumor` and `tumor`, but does in the genotypes `AA`, `Aa` and `aa`."""
    cases = {"".join(filter(str.isalpha, way)) for way in ways}
    folded = fold_label(ways[0])
    short = len(folded) == 2 and folded not in ("no", "wt", "ii", "iv")
    return len(cases) > 1 and bool(GENOTYPE.fullmatch(folded) or (short and len(cases) > 2))


def look_alike(names: dict[str, str]) -> list[str]:
    """Pairs of classes such as `tumor` and `tumour`, but not `grade II` and `grade III`."""
    words = {label: re.sub(r"\d|\b[ivx]+\b", "", label) for label in islice(names, MOST_COMPARED)}
    return [
        f"'{names[a]}' and '{names[b]}'"
        for a, b in combinations(words, 2)
        if words[a] != words[b] and SequenceMatcher(None, a[:80], b[:80]).ratio() > 0.9
    ]


def wanted_values(column: str, given: object, cells: Iterable[str]) -> list[str]:
    """The cells that a row filter's value, or list of values, stands for. Null means blank."""
    folded = {cell: fold_label(cell) for cell in set(cells)}
    values = given if isinstance(given, list) else [given]
    wanted = [fold_label("" if value is None else str(value)) for value in values]
    for at, value in enumerate(values):
        if isinstance(value, float) and wanted[at] not in folded.values():
            wanted[at] = fold_label(repr(value))  # a spreadsheet stores 0.50 as 0.5
    if absent := [value for value in wanted if value not in folded.values()]:
        hint = suggest(absent[0], sorted(folded))
        raise Refusal(f"no slide has '{absent[0]}' in the column '{column}'. {hint}")
    return [cell for cell, value in folded.items() if value in wanted]


def _natural_order(label: str) -> tuple[bool, list[int | str]]:
    # Minus comes first and plus last, because the last of two classes is the positive one.
    parts = re.split(r"(\d+)", label.replace("+/-", "±").replace("+", chr(sys.maxunicode)))
    sign = -1 if label.startswith(("-", "\N{MINUS SIGN}")) else 1
    return sign > 0, [sign * int(part) if odd % 2 else part for odd, part in enumerate(parts)]
