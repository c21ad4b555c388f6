"""Divides slides by a column of the label table, for the report to score each part."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from milbench.cohort.labels import classes_in, fold_label

BANDS = 3
MOST_CODES = 6
"""A column with more distinct numbers than this is a measurement, and not a grade or a stage."""
MOST_GROUPS = 12
MISSING, REST = "(missing)", "(all others)"


def subgroups(
    cells: Mapping[str, str], patients: Mapping[str, str], codes: bool = False
) -> dict[str, list[str]]:
    """Each group's slides, in the order to show them. `patients` has every slide, and `codes`
    says that the column's numbers are names, as those of sites are."""
    names = classes_in(cells.get(slide, "") for slide in patients)
    folded = {slide: fold_label(cells.get(slide, "")) for slide in patients}
    known = {slide: value for slide, value in folded.items() if value in names}
    # A patient counts once, however many slides they have.
    values = [value for _, value in {(patients[slide], value) for slide, value in known.items()}]
    numbers = {value: _number(name) for value, name in names.items()}
    measured = sorted((v for v in names if not math.isnan(numbers[v])), key=numbers.__getitem__)
    # A measurement may have a few cells such as >89, which get groups of their own.
    if not codes and len(measured) > max(MOST_CODES, len(names) / 2):
        bands = _bands([numbers[value] for value in values if not math.isnan(numbers[value])])
        banded = {value: bands[numbers[value]] for value in measured}
        names = banded | {value: name for value, name in names.items() if value not in banded}
    sizes = Counter(names[value] for value in sorted(values))
    kept = {name for name, _ in sizes.most_common(MOST_GROUPS - (len(sizes) > MOST_GROUPS))}
    groups: dict[str, list[str]] = {name: [] for name in names.values() if name in kept}
    groups |= {REST: [], MISSING: []}
    for slide in patients:
        name = names[known[slide]] if slide in known else MISSING
        groups[name if name in groups else REST].append(slide)
    return {name: slides for name, slides in groups.items() if slides}


def _number(cell: str) -> float:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def _bands(values: list[float]) -> dict[float, str]:
    """The band of each value, named by its range. The bands are as equal in size as ties allow."""
    cuts = np.quantile(values, np.arange(1, BANDS) / BANDS, method="inverted_cdf")
    distinct = np.unique(values)
    found: dict[float, str] = {}
    for band in np.split(distinct, np.searchsorted(distinct, cuts, "right")):
        ends = dict.fromkeys(f"{value:.6g}" for value in (*band[:1], *band[-1:]))
        found |= dict.fromkeys(band.tolist(), " to ".join(ends))
    return found
