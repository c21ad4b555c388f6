"""Does mixing hurt when few tiles carry the label, and does guided pairing help?

    python benchmark/experiments/tumour_share.py TILES FOLDER

TILES holds the colorectal tiles of Kather et al. (Sci Rep 6:27988, 2016) as JPEG, in a folder per
tissue class, with the patient as `CRC-Prim-HE-NN` in each name. The tiles are real; the bags are
synthetic, each from one patient's tiles.
"""

import json
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np

import milbench
from milbench.features.embedding import Embedder
from milbench.features.weights import TimmSettings, timm_encoder
from milbench.storage import Digests, OutputFolder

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
    paths = sorted(path for kind in (*NORMAL, "tumor") for path in (tiles / kind).glob("*.jpg"))
    kinds = np.array([path.parent.name for path in paths])
    patients = np.array([path.name.partition("CRC-Prim-HE-")[2][:2] for path in paths])
    features, rng = embed(paths, folder), np.random.default_rng(0)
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


def embed(paths: list[Path], folder: Path) -> np.ndarray:
    spec = timm_encoder("resnet18.tv_in1k", TimmSettings(), Digests(OutputFolder(folder), folder))

    def read(index: int, _: int, out: np.ndarray) -> None:
        out[:] = cv2.imread(paths[index], cv2.IMREAD_COLOR_RGB)

    indices = np.arange(len(paths)).repeat(2).reshape(-1, 2)
    return np.concatenate(list(Embedder(spec.from_source(), 150).embed(read, indices)))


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
