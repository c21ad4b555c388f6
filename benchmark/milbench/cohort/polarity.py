"""Which of two classes is the positive one, as far as their names tell."""

import re
from collections.abc import Sequence

from milbench.cohort.labels import fold_label


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


ABSENT = _words(
    r"\w*wild\w*|\w*wt|w/t|normal\w*|[a-z]*(?<!triple )(?<!triple)neg(ati[a-z]+)?|healthy|controls?"
    r"|ctrl|absent|none|false|zero|free|mss|stable|pmmr|mmr ?p|proficient|intact|retained"
    r"|preserved|alive|living|^n$|^0$"
)
NEGATED = _words(r"non\w*|not?|without|un(mut|methyl|ampl|alter|affect|involv|detect)\w*")
MILD = _words(r"low(er|grade|risk)?|lo|lg|msi ?l|benign\w*|mild|early|reactive|others?|rest")
PRESENT = _words(
    r"\w*mut(ant|ated|ation)?|pos(iti[a-z]+)?|yes|true|present|high(er|grade|risk)?|hi|hg|msi ?h?"
    r"|dmmr|deficient|tumou?r\w*|cancer\w*|\w*carcinoma|malignant|metasta\w+"
)


def positive_of(pair: Sequence[str]) -> int:
    """The class that has what the other lacks; else the later one."""
    first, second = (fold_label(name) for name in pair)
    if not re.search(r"[^\W\d]", first + second):
        return 1
    # `methylated` and `unmethylated`, whatever the word.
    if second.replace("-", "") == "un" + first:
        return int(_strength(first) < 0)
    return int(_strength(second) >= _strength(first))


def _strength(label: str) -> int:
    text = re.sub(r"[\s_-]+", " ", label).strip()
    absent = ABSENT.search(text) or label.endswith(("-", "\N{MINUS SIGN}", "(-)"))
    if NEGATED.search(text) and text != "none":
        return 1 if absent else -2
    if absent:
        return -3
    return -1 if MILD.search(text) else int(bool(PRESENT.search(text)))
