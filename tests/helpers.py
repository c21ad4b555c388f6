"""Small synthetic cohorts and studies."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import DEFAULT, patch

import numpy as np
import polars as pl

from milbench.runtime.local import Local
from milbench.runtime.privacy import NO_REPORTING
from milbench.slides.synthetic import paint_slide, write_slide
from planted import grid_coords, new_run, planted_bag, planted_part  # noqa: F401

REPOSITORY = Path(__file__).parents[1]
REAL_DATA = REPOSITORY.parent / "shared" / "data"

TINY_ENCODER = """
from torch import nn
from milbench.features.encoder import Encoder

class Tiny(Encoder):
    def __init__(self, *, width: int = 8):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 5, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )

    def forward(self, tiles):
        return self.layers(tiles)
"""


def feature_cohort(folder, patients=12, slides_each=2, classes=("normal", "tumour"), seed=0):
    """Writes features and labels.csv, and returns the study file's entry for them."""
    rng = np.random.default_rng(seed)
    (folder / "features").mkdir(parents=True)
    rows = []
    for patient in range(patients):
        for slide in range(slides_each):
            label = patient % len(classes)
            np.save(folder / "features" / f"{patient:03}.{slide}.npy", planted_bag(label, rng))
            rows.append((f"{patient:03}.{slide}", f"P{patient}", classes[label]))
    table = pl.DataFrame(rows, ["slide_id", "patient_id", "label"], orient="row")
    table.write_csv(folder / "labels.csv")
    return {"labels": "labels.csv", "features": "features"}


def slide_cohort(folder, count=8, side=768):
    """Writes slides, labels.csv and a tiny encoder; returns the study file's keys for them."""
    (folder / "slides").mkdir(parents=True)
    rows = ["slide_id,patient_id,label"]
    for number in range(count):
        image = paint_slide(side, 0.5, number % 2 == 1, np.random.default_rng(number))
        write_slide(folder / "slides" / f"s{number}.svs", image, 0.5)
        rows.append(f"s{number},p{number},{number % 2}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    (folder / "tiny_encoder.py").write_text(TINY_ENCODER)
    return {
        "datasets": {"cohort": {"labels": "labels.csv", "slides": "slides"}},
        "tiling": {"size": 64},
        "encoders": [{"name": "tiny_encoder:Tiny", "alias": "tiny"}],
    }


def write_study(folder, file="study.yaml", **keys):
    study = {
        "output": "out",
        "datasets": {"cohort": {"labels": "labels.csv", "features": "features"}},
        "models": ["mean"],
        "splits": {"folds": 2},
        "training": {"epochs": 3, "lr": 0.01},
    }
    (folder / file).write_text(json.dumps(study | keys))
    return folder / file


def in_process():
    """Studies in this block run their jobs here, without the wait for Ray."""
    return patch("milbench.pipeline.session.Cluster", lambda *_: Local("cpu"))


def unpublished():
    """Studies in this block write no tables or report, and leave MLflow alone."""
    return patch.multiple("milbench.pipeline.publishing", write_outputs=DEFAULT, _track=DEFAULT)


def read_csv(path):
    return pl.read_csv(path, infer_schema=False)


def probabilities(output):
    """Each prediction's probabilities, under names that do not depend on the run's id."""
    runs = pl.read_parquet(output / "results.parquet")
    names = ["model", "augmentation", "split", "seed", "slide_id"]
    joined = pl.read_parquet(output / "predictions.parquet").join(runs, "run_id")
    return joined.select(*names, "^p_.*$").sort(names)


def cli(*arguments, **options):
    command = [sys.executable, "-m", "milbench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    """Runs a server until the block ends."""
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MARIMO_SKIP_UPDATE_CHECK": "1"}
    environment = os.environ | NO_REPORTING | quiet
    server = subprocess.Popen(command, env=environment, start_new_session=True, **options)
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None
            time.sleep(0.1)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
