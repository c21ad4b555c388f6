"""Synthetic results, for testing the statistics and the report without training anything."""

from dataclasses import replace

import numpy as np
import polars as pl

from milbench.analysis.results import SLIDE_COLUMNS, Results
from milbench.pipeline.results import CASES, DISTANCES, GANS, IMPORTANCE, PLACES, TRIALS, VERSIONS
from milbench.training.classification import Scored


def results_of(
    skills,
    splits=5,
    seeds=1,
    patients=20,
    copies=1,
    dataset="d",
    classes=("a", "b"),
    shared_noise=False,
    fixed=False,
):
    """`skills` maps (model, augmentation) to how far its logits lean to the right class."""
    labels = (np.arange(patients) % len(classes)).repeat(copies)
    cohort = pl.DataFrame(
        {"patient_id": [f"{dataset} {n}" for n in np.arange(patients).repeat(copies)]}
    )
    cohort = cohort.with_columns(
        dataset=pl.lit(dataset),
        slide_id=pl.format("s{}", pl.int_range(pl.len())),
        label=np.array(classes)[labels],
        site=pl.format("site {}", pl.int_range(pl.len()) % 3),
    )
    positive, runs, predictions = (1 if len(classes) == 2 else None), [], []
    for number, ((model, augmentation), skill) in enumerate(skills.items()):
        for split, seed in np.ndindex(splits, seeds):
            rng = np.random.default_rng([0 if shared_noise else number, split, seed])
            noise = rng.normal(size=(patients, len(classes))).repeat(copies, 0)
            odds = np.exp(noise + skill * np.eye(len(classes))[labels])
            p = odds / odds.sum(1, keepdims=True)
            run_id = f"{dataset} {number} {split} {seed} {skill}"
            runs.append(
                {
                    "run_id": run_id,
                    "dataset": dataset,
                    "encoder": "e",
                    "stain": "none",
                    "model": model,
                }
                | {"augmentation": augmentation, "split": str(split), "seed": seed, "status": "ok"}
                | {"n_train": 80, "n_val": 0, "n_test": 20, "seconds": 1.0, "reason": ""}
                | {"thresholds": [1 / len(classes)] * len(classes), "other_rule": "none"}
                | {"epoch": 2}
                | Scored(labels, p, classes, positive).metrics()
            )
            columns = {f"p_{name}": p[:, c] for c, name in enumerate(classes)}
            called = np.array(classes)[p.argmax(1)]
            predictions.append(
                cohort.drop("dataset", "site").with_columns(
                    run_id=pl.lit(run_id), prediction=called, **columns
                )
            )
    runs = pl.DataFrame(runs)
    slides = [
        row
        | {
            "encoder": "e",
            "stain": "none",
            "status": "ok",
            "tiles": 9,
            "digest": dataset + row["slide_id"],
        }
        for row in cohort.rows(named=True)
    ]
    return Results(
        name="made up",
        datasets=pl.DataFrame(
            [
                {
                    "dataset": dataset,
                    "classes": list(classes),
                    "positive": positive,
                    "external_for": None,
                    "subset_of": None,
                }
            ]
        ),
        cohort=cohort.with_columns(bag="slide_id", type=pl.lit(None, pl.String)),
        # Only whether every split tests the same slides is read from this.
        splits=pl.DataFrame(
            {"dataset": dataset, "split": range(splits), "part": "test"}
        ).with_columns(slide_id=pl.col("split") * (not fixed)),
        slides=pl.DataFrame(slides, SLIDE_COLUMNS),
        runs=runs,
        predictions=pl.concat(predictions),
        curves=runs.select("run_id", train_loss=[0.7, 0.4, 0.3], val_loss=[0.7, 0.5, 0.6]),
        trials=pl.DataFrame(schema=TRIALS),
        importance=pl.DataFrame(schema=IMPORTANCE),
        distances=pl.DataFrame(schema=DISTANCES),
        gans=pl.DataFrame(schema=GANS),
        versions=pl.DataFrame(schema=VERSIONS),
        places=pl.DataFrame(schema=PLACES),
        cases=pl.DataFrame(schema=CASES),
        settings={"seed": "0"},
    )


def with_scores(scores):
    """`scores` maps (model, augmentation) to its AUCs: a list, per split, of a list, per seed.

    No predictions go with them, so differences get the corrected t-test.
    """
    values = np.array(list(scores.values()), dtype=float)
    results = results_of(dict.fromkeys(scores, 1.0), *values.shape[1:])
    runs = results.runs.with_columns(auc=pl.Series(values.ravel(), nan_to_null=True))
    return replace(results, runs=runs, predictions=results.predictions.clear())
