"""Does mixing hurt when few tiles carry the label, and does guided pairing help?

    cd benchmark && python -m experiments.tumour_share TILES FOLDER

The tiles are real (see tiles.py); the bags are synthetic, each from one patient's tiles.
"""

import json
import sys
from pathlib import Path

import h5py
import numpy as np

import milbench
from experiments.tiles import embedded_tiles

SIDE, BAGS_PER_PATIENT, TUMOUR_TILES = 8, 12, (1, 4, 16)
NORMAL = ("adipose", "debris", "lympho", "mucosa", "stroma")
STUDY = {
    "output": "output",
    "models": [
        {"name": "abmil", "gated": True, "width": 128, "attention_width": 64},
        {"name": "dsmil", "query": "linear"},
    ],
    "augmentations": [
        "none",
        {"name": "inter_mixup", "alias": "inter V1"},
        {"name": "inter_mixup", "alias": "inter V2", "pairs": "any"},
        {"name": "inter_mixup", "alias": "inter V1, similar", "pairing": "similar"},
        {"name": "intra_mixup", "alias": "intra linear"},
        {"name": "intra_mixup", "alias": "intra multilinear", "kind": "multilinear"},
        {"name": "intra_mixup", "alias": "intra, similar", "pairing": "similar"},
        {"name": "intra_mixup", "alias": "intra, spatial", "pairing": "spatial"},
    ],
    "splits": {"folds": 5, "repeats": 2},
    "training": {"epochs": 10, "lr": 5e-4},
}


def main(tiles: Path, folder: Path) -> None:
    features, kinds, patients = embedded_tiles(tiles, (*NORMAL, "tumor"), folder)
    rng = np.random.default_rng(0)
    coords = np.array(list(np.ndindex(SIDE, SIDE))) * 150
    datasets = {}
    for count in TUMOUR_TILES:
        (own := folder / f"{count} of {SIDE**2}").mkdir(parents=True, exist_ok=True)
        rows = ["slide_id,patient_id,label"]
        for patient in np.intersect1d(patients[kinds == "tumor"], patients[kinds != "tumor"]):
            for number in range(BAGS_PER_PATIENT):
                bag = draw_bag(kinds, patients == patient, count * (number % 2), rng)
                with h5py.File(own / f"{patient}-{number}.h5", "w") as file:
                    file["features"], file["coords"] = features[bag], coords
                rows.append(f"{patient}-{number},{patient},{('normal', 'tumour')[number % 2]}")
        (own / "labels.csv").write_text("\n".join(rows))
        datasets[own.name] = {"labels": f"{own.name}/labels.csv", "features": own.name}
    (folder / "tumour-share.yaml").write_text(json.dumps(STUDY | {"datasets": datasets}))
    milbench.run(folder / "tumour-share.yaml")


def draw_bag(
    kinds: np.ndarray, own: np.ndarray, tumour: int, rng: np.random.Generator
) -> np.ndarray:
    """Bands of normal tissue by kind, with the tumour tiles as one square."""
    grid = np.sort(rng.choice(np.flatnonzero(own & (kinds != "tumor")), SIDE**2)).reshape(
        SIDE, SIDE
    )
    side = int(tumour**0.5)
    top, left = rng.integers(SIDE - side + 1, size=2)
    square = rng.choice(np.flatnonzero(own & (kinds == "tumor")), (side, side))
    grid[top : top + side, left : left + side] = square
    return grid.ravel()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
