"""Whether the hospital or scanner gives the label away, and how each site fares."""

import numpy as np
import polars as pl
from scipy import special

from milbench.analysis.predictions import as_scored, named_predictions
from milbench.analysis.results import CONFIGURATION, Results

SURPRISING = 0.01
LEAST_EXPLAINED = 0.2


def site_by_label(cohort: pl.DataFrame, classes: list[str]) -> pl.DataFrame:
    """Patients per site and class, the largest site first."""
    patients = (
        pl.col("patient_id").filter(pl.col("label") == name).n_unique().alias(f"{name} patients")
        for name in classes
    )
    table = cohort.drop_nulls("site").group_by("site").agg(patients)
    return table.sort(pl.sum_horizontal(pl.exclude("site")), "site", descending=[True, False])


def site_warning(table: pl.DataFrame) -> str | None:
    """A notice, if in `site_by_label` the site tells clearly more than the classes' prevalence.

    With many patients a faint link is significant, so it must also be strong.
    """
    if (explained := explained_variance(table)) is None:
        return None
    counts = _counts(table)
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    p = special.chdtrc(freedom, ((counts - expected) ** 2 / expected).sum())
    pure = int(((counts > 0).sum(1) == 1).sum())
    if pure < len(counts) and (p >= SURPRISING or explained < LEAST_EXPLAINED):
        return None
    return (
        f"SITE PREDICTS THE LABEL: the site explains {explained:.0%} of the label's variance, and "
        f"{pure} of {len(counts)} sites have one class only. A model can score by recognising the "
        "site, unless it is tested on other sites: `splits: {group: site}`."
    )


def explained_variance(table: pl.DataFrame) -> float | None:
    """The adjusted R² of one-hot labels on the site, if `site_by_label` has enough to tell.

    Adjusted, because small sites seem to explain much by chance alone.
    """
    counts = _counts(table)
    if min(counts.shape) < 2 or counts.sum() < 2 * len(counts):
        return None
    sizes, patients = counts.sum(1), counts.sum()
    within = patients - (np.square(counts).sum(1) / sizes).sum()
    total = patients - np.square(counts.sum(0)).sum() / patients
    return max(0.0, float(1 - (within / (patients - len(counts))) / (total / (patients - 1))))


def _counts(table: pl.DataFrame) -> np.ndarray:
    counts = table.drop("site").to_numpy().astype(float)
    return counts[counts.any(1)][:, counts.any(0)]


def site_metrics(results: Results) -> pl.DataFrame:
    """Each configuration's recall of each class at each site, with the AUC where there is one.

    A site's AUC ranks its slides by their mean held-out probabilities.
    """
    sites = (
        results.cohort.drop_nulls("site")
        .select("dataset", "site", slide_id="bag")
        .unique(["dataset", "slide_id"], keep="first")
    )
    rows = named_predictions(results).join(sites, ["dataset", "slide_id"], maintain_order="left")
    by = [*CONFIGURATION, "site"]
    recalls = rows.group_by(*by, "label").agg(
        slides=pl.col("slide_id").n_unique(),
        recall=(pl.col("label") == pl.col("prediction")).mean(),
    )
    slides = rows.group_by(*by, "slide_id", "label").agg(pl.col("^p_.*$").mean())
    mixed = slides.filter(pl.col("label").n_unique().over(by) > 1)
    aucs = [
        (*key, as_scored(own, results, key[0]).metric("auc")[0]) for key, own in mixed.group_by(by)
    ]
    schema = dict.fromkeys(by, pl.String) | {"site_auc": pl.Float64}
    return recalls.join(pl.DataFrame(aucs, schema, orient="row").fill_nan(None), by, "left").sort(
        *by, "label"
    )
