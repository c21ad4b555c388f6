"""Cohorts from a few synthetic columns, with an empty file for each slide."""

import polars as pl

from milbench.cohort.cohort import load_cohort
from milbench.cohort.dataset import Columns, Dataset


def write_table(folder, table, name="labels.csv"):
    folder.mkdir(parents=True, exist_ok=True)
    frame = pl.DataFrame({column: list(map(str, cells)) for column, cells in table.items()})
    frame.write_csv(folder / name, separator="\t" if name.endswith(".tsv") else ",")
    return folder / name


def touch(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()
    return folder


def cohort_from(folder, table, columns=None, training=None, files=None, **options):
    features = touch(folder / "features", files or (f"{name}.npy" for name in table["slide_id"]))
    dataset = Dataset(
        labels=write_table(folder, table),
        features=features,
        columns=Columns(**columns or {}),
        external_for="training" if training else None,
        **options,
    )
    return load_cohort(dataset, training)


def labelled(folder, *labels, **options):
    return cohort_from(folder, {"slide_id": range(len(labels)), "label": labels}, **options)
