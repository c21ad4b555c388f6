"""Writes first_release.tar.xz: synthetic inputs, their output folder and an exported model.

Run it with the first release (commit 2c6715f) installed, never with the present code:
python tests/release/write_fixture.py EMPTY_FOLDER
"""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

import milbench
from milbench.slides.synthetic import paint_slide, write_slide

OWN_MODEL = """\
from torch import nn

from milbench.models import BagByBag, Output
from pooling import pool


class Own(BagByBag):
    def __init__(self, features, classes, *, scale: float = 1.0):
        super().__init__()
        self.scale, self.score = scale, nn.Linear(features, classes)

    def one_bag(self, features):
        logits = self.scale * self.score(features)
        return Output(pool(logits), logits.amax(2))
"""
NETWORK = {"embed_dim": 8, "depth": 1, "num_heads": 1, "img_size": 32, "patch_size": 8}
ENCODER = {"name": "vit_tiny_patch16_224", "args": NETWORK, "weights": "vit.safetensors"}
STUDY = {
    "output": "out",
    "datasets": {
        "scans": {"labels": "labels.csv", "slides": "slides"},
        "bags": {"labels": "labels.csv", "features": "features", "positive": "a"},
    },
    "tiling": {"size": 64, "min_tissue": 0},
    "stains": ["reinhard"],
    "encoders": [ENCODER | {"input_size": 32, "alias": "vit", "precision": "float32"}],
    "models": [
        {"name": "abmil", "width": 8, "attention_width": 4},
        {"name": "max", "pool": "instance", "optimizer": "sgd"},
        "mine:Own",
    ],
    "augmentations": [{"name": "chain", "steps": ["noise", "intra_mixup"]}],
    "splits": {"folds": 2, "validation": 0.34},
    "training": {"epochs": 2, "lr": 0.01},
    "search": {"trials": 2, "models": {"abmil": {"lr": {"low": 0.001, "high": 0.1}}}},
}


def write_inputs(folder):
    for name in ("slides", "features"):
        (folder / name).mkdir(parents=True)
    rows = ["slide_id,patient_id,label"]
    for number in range(12):
        rng, label = np.random.default_rng(number), number % 2
        image = paint_slide(192, 0.5, bool(label), rng)
        write_slide(folder / "slides" / f"s{number}.svs", image, 0.5)
        np.save(folder / "features" / f"s{number}.npy", rng.normal(label, 1, (5, 4)))
        rows.append(f"s{number},p{number},{'ab'[label]}")
    torch.manual_seed(0)
    network = timm.create_model(ENCODER["name"], num_classes=0, **NETWORK)
    save_file(network.state_dict(), folder / ENCODER["weights"])
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    (folder / "mine.py").write_text(OWN_MODEL)
    (folder / "pooling.py").write_text("def pool(logits):\n    return logits.mean(1)\n")
    (folder / "study.yaml").write_text(json.dumps(STUDY))


if __name__ == "__main__":
    write_inputs(folder := Path(sys.argv[1]))
    milbench.search(folder / "study.yaml")
    milbench.export(folder / "out", folder / "exported", dataset="scans", model="abmil")
    expected = milbench.predict(folder / "exported", folder / "slides")
    expected.write_parquet(folder / "expected.parquet")

    def needed(member):
        """The report and its figures would be most of the archive, and are rebuilt anyway."""
        bulky = member.name.endswith((".svg", ".pdf", "report.html", ".log", "__pycache__"))
        return member if member.name.endswith("optuna.log") or not bulky else None

    with tarfile.open(Path(__file__).with_name("first_release.tar.xz"), "w:xz") as archive:
        archive.add(folder, ".", filter=needed)
