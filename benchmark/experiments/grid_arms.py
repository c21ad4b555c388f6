"""The five arms of the grid augmentation study, on an imbalanced cohort of three classes.

    cd benchmark && python -m experiments.grid_arms TILES FOLDER

The tiles are real (see tiles.py). The maps are synthetic: smooth regions of one patient's normal
tissue, of which a part is tumour in one class and lymphocytes in another.
"""

import json
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np

import milbench
from experiments.tiles import embedded_tiles

SIDE = 8
BACKGROUND = ("adipose", "debris", "mucosa", "stroma")
MAPS_PER_PATIENT = {"normal": 12, "tumor": 6, "lympho": 3}
GAN = {"size": SIDE, "width": 64, "epochs": 100, "batch_size": 16}
STUDY = {
    "output": "output",
    "datasets": {"maps": {"labels": "labels.csv", "features": "maps"}},
    "models": [{"name": "grid_attention", "filters": 16}],
    "augmentations": [
        {"name": "balancing", "alias": "unaugmented", "transforms": False, "versions": 19},
        {"name": "balancing", "alias": "transforms"},
        {"name": "balancing", "alias": "cGAN", "transforms": False, "gan": GAN},
        {
            "name": "balancing",
            "alias": "transforms + GAN per class",
            "gan": GAN | {"kind": "per_class"},
        },
        {"name": "balancing", "alias": "transforms + cGAN", "gan": GAN},
    ],
    "splits": {"folds": 4, "repeats": 3},
    "training": {"epochs": 3, "batch_size": 8, "optimizer": "adamw", "lr": 1e-4},
    "analysis": {"metric": "macro_f1"},
}


def write_cohort(tiles: Path, folder: Path) -> None:
    features, kinds, patients = embedded_tiles(tiles, (*BACKGROUND, "tumor", "lympho"), folder)
    (folder / "maps").mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), ["slide_id,patient_id,label"]
    coords = np.array(list(np.ndindex(SIDE, SIDE)))[:, ::-1] * 150
    for patient in np.unique(patients):
        pools = {
            kind: np.flatnonzero((kinds == kind) & (patients == patient)) for kind in set(kinds)
        }
        background = [kind for kind in BACKGROUND if len(pools[kind])]
        for label, count in MAPS_PER_PATIENT.items():
            for number in range(
                count if background and (label == "normal" or len(pools[label])) else 0
            ):
                layout = np.array(background, object)[
                    np.argmax([smooth(rng) for _ in background], 0)
                ]
                if label != "normal":
                    layout[np.argsort(smooth(rng))[: rng.integers(12, 28)]] = label
                name = f"{patient}-{label}-{number}"
                with h5py.File(folder / "maps" / f"{name}.h5", "w") as file:
                    file["features"] = features[[rng.choice(pools[kind]) for kind in layout]]
                    file["coords"] = coords
                rows.append(f"{name},{patient},{label}")
    (folder / "labels.csv").write_text("\n".join(rows))


def smooth(rng: np.random.Generator) -> np.ndarray:
    """A random field, with one value per cell."""
    return cv2.resize(rng.normal(size=(3, 3)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC).ravel()


if __name__ == "__main__":
    tiles, folder = map(Path, sys.argv[1:])
    write_cohort(tiles, folder)
    (folder / "grid-arms.yaml").write_text(json.dumps(STUDY))
    milbench.run(folder / "grid-arms.yaml")
