"""Text and tables as LaTeX that any engine compiles, with no package but booktabs."""

# ruff: noqa: RUF001

import re
import unicodedata
from functools import cache
from string import ascii_letters

import polars as pl

from milbench.errors import printable
from milbench.reporting.layout import LONG, WRAPPED, heading_lines, side_by_side

PAGE_WIDTH, PAGE_ROWS = 86, 40
"""In digits and lines, at 10 pt between margins of 2.5 cm."""
MATH, TEXT = "$\\{}$", "\\{}{{}}"


def _table(characters: str, commands: str, form: str) -> dict[str, str]:
    return dict(zip(characters, map(form.format, commands.split()), strict=True))


def _greek(letters: str) -> dict[str, str]:
    names = (unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA") for letter in letters)
    cased = (n.title() if c.isupper() else n.lower() for c, n in zip(letters, names, strict=True))
    return _table(letters, " ".join(cased), MATH)


SYMBOLS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | _table("\\~^<", "textbackslash textasciitilde textasciicircum textless", TEXT)
    | _table(">|`–—…", "textgreater textbar textasciigrave textendash textemdash dots", TEXT)
    | _table("‘’“”", "textquoteleft textquoteright textquotedblleft textquotedblright", TEXT)
    | _table("ßæÆœŒøØłŁı", "ss ae AE oe OE o O l L i", TEXT)
    | _table("±·×÷≥≤≠≈∞µ", "pm cdot times div geq leq neq approx infty mu", MATH)
    | _table("→←↑↓", "rightarrow leftarrow uparrow downarrow", MATH)
    | _table("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻°′", r"0 1 2 3 4 5 6 7 8 9 + - \circ \prime", "$^{}$")
    | _table("₀₁₂₃₄₅₆₇₈₉", "0 1 2 3 4 5 6 7 8 9", "$_{}$")
    | _greek("αβγδεζηθικλμνξπρσςτυφχψωΓΔΘΛΞΠΣΥΦΨΩ")
    | _table("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "A B E Z H I K M N O P T X o", "{}")
    # After the end of a row, the first two would be read as its options.
    | {"[": "{[}", "*": "{*}", '"': r'\texttt{"}', "−": "$-$", "\n": " ", "\t": " "}
)
ACCENTS = _table(
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
    "` ' ^ ~ = u . \" r H v c",
    "\\{}",
)


def escaped(text: str) -> str:
    whole = "".join(map(_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"([-'])(?=\1)", r"\1{}", whole)  # no dash for --, and no quotation mark for ''


def latex(table: pl.DataFrame) -> str:
    """A tabular, or several below each other if one would not fit on a page."""
    text = table.select(pl.all().cast(pl.String).fill_null(""))
    parts = []
    for part in side_by_side(text, PAGE_WIDTH):
        wraps = [max(map(len, column), default=0) > LONG for column in part]
        rows = PAGE_ROWS // (4 if any(wraps) else 1)
        parts += [_tabular(some, wraps) for some in list(part.iter_slices(rows)) or [part]]
    return "\\par\\medskip\\noindent\n".join(parts)


def _tabular(table: pl.DataFrame, wraps: list[bool]) -> str:
    kinds = "".join(f"p{{{WRAPPED / 2:g}em}}" if wrapped else "l" for wrapped in wraps)
    head = " & ".join(map(_heading, table)) + r" \\"
    body = (
        " & ".join(_wrapped(c) if w else escaped(c) for c, w in zip(row, wraps, strict=True))
        + r" \\"
        for row in table.rows()
    )
    opening = [rf"\begin{{tabular}}{{{kinds}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", ""])


def _heading(column: pl.Series) -> str:
    lines = [escaped(line) for line in heading_lines(column)]
    return rf"\shortstack[l]{{{r'\strut\\ '.join(lines)}}}" if len(lines) > 1 else "".join(lines)


def _wrapped(cell: str) -> str:
    """Ids have no spaces to break at."""
    pieces = map(escaped, re.sub(r"\S{16}(?=\S)", "\\g<0>\n", cell.replace("\n", " ")).split("\n"))
    return r"\rightskip=0pt plus 8em\relax " + r"\allowbreak{}".join(pieces)


@cache
def _character(character: str) -> str:
    """One that the standard fonts lack goes by its code point."""
    if character in SYMBOLS or character.isascii():
        return SYMBOLS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0] in ascii_letters and parts[1:] in ACCENTS:
        return f"{ACCENTS[parts[1:]]}{{{parts[0]}}}"
    if (plain := unicodedata.normalize("NFKC", character)).isascii():
        return "".join(map(_character, plain))
    return f"{{[}}U+{ord(character):04X}]"
