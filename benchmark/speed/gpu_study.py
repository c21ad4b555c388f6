"""A whole study on one GPU, from slides to stored runs, without Ray."""

import json
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import timm
import torch
from safetensors.torch import save_file

from milbench.pipeline.extraction import extract
from milbench.pipeline.records import read_record
from milbench.pipeline.runs import plan_runs, train_runs, untrained
from milbench.pipeline.terminal import Terminal
from milbench.runtime.local import Local
from milbench.study.plan import make_plan
from speed import plain
from speed.gpu_embedding import SIZE, plain_features, slides_and_corners
from speed.measure import OURS, PLAIN, Row

ENCODER, FOLDS, SEEDS, EPOCHS = "vit_large_patch16_224", 5, 3, 20


def rows(folder: Path) -> Iterator[Row]:
    slides = slides_and_corners(folder)
    with torch.device("cuda"):
        network: Any = timm.create_model(ENCODER, num_classes=0).eval()
    save_file(network.state_dict(), folder / "encoder.safetensors")
    labels = [f"{path.stem},{number},{number % 2}\n" for number, path in enumerate(slides)]
    (folder / "labels.csv").write_text("slide_id,patient_id,label\n" + "".join(labels))
    study = {
        "datasets": {"synthetic": {"labels": "labels.csv", "slides": "slides"}},
        "tiling": {"size": SIZE, "min_tissue": 0},
        "encoders": [{"name": ENCODER, "weights": "encoder.safetensors"}],
        "models": [{"name": "abmil", "gated": True}, "clam_sb"],
        "augmentations": ["none", "intra_mixup"],
        "splits": {"folds": FOLDS},
        "training": {"epochs": EPOCHS, "seeds": SEEDS},
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    ours, theirs = _ours(folder / "study.yaml"), _plain(network, slides, folder)
    notes = [
        f"{stage} {ours[stage]:.0f} s against {theirs[stage]:.0f} s"
        for stage in ("features", "runs")
    ]
    rates = {OURS: 3600 / sum(ours.values()), PLAIN: 3600 / sum(theirs.values())}
    yield Row(f"Study: {len(slides)} slides, ViT-L, {4 * FOLDS * SEEDS} runs", "/h", rates, notes)


def _ours(study: Path) -> dict[str, float]:
    started, runner, terminal = time.perf_counter(), Local("cuda"), Terminal(quiet=True)
    extract(plan := make_plan(study), runner, terminal)
    embedded, groups = time.perf_counter(), plan_runs(plan)
    train_runs(plan, groups, keys := untrained(plan, groups), runner, terminal)
    for record in (read_record(plan.study.output.run(key)) for key in keys):
        if record is None or record.failure:
            raise RuntimeError(record and record.failure)
    return {"features": embedded - started, "runs": time.perf_counter() - embedded}


def _plain(network: Any, slides: dict[Path, np.ndarray], folder: Path) -> dict[str, float]:
    """It works in turn, so a fifth of the slides and one run of each kind give the time."""
    some, bags = dict(list(slides.items())[2::5]), []
    started = time.perf_counter()
    for path, corners in some.items():
        with h5py.File(folder / "plain.h5", "w") as file:
            file["features"] = features = plain_features(network, 224, path, corners)
        bags.append(torch.from_numpy(features).cuda())
    share = sum(map(len, some.values())) / sum(map(len, slides.values()))
    embedded, steps = time.perf_counter(), EPOCHS * (len(slides) - len(slides) // FOLDS)
    for model, arm in product((plain.GatedABMIL, plain.CLAM), ("none", "linear")):
        order = (bags[step % len(bags)] for step in range(steps))
        plain.train_in_16_bits(model(network.num_features, 2).cuda(), order, arm)
    return {
        "features": (embedded - started) / share,
        "runs": (time.perf_counter() - embedded) * FOLDS * SEEDS,
    }
