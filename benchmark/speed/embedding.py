"""Tiles per second from a slide to features, on all cores, and on the GPU if there is one."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
import timm
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from milbench.features.embedding import Embedder
from milbench.features.encoder import IMAGENET_MEAN, IMAGENET_STD, TimmEncoder
from milbench.pipeline.workers.process import prepare_process
from milbench.slides.jpeg import JpegLevel
from speed import inputs, peers, plain
from speed.measure import CORES, DEVICE, OURS, PLAIN, Row, apart, peak_memory, product_rate, race

ENCODERS = {"resnet18.tv_in1k": 16, "resnet50.a1_in1k": 8}  # and the tiles along a slide's side
BARE = not (peers.installed("openslide") and peers.installed("imagecodecs"))
WORKERS = 1 if DEVICE == "cuda" else CORES


def rows(folder: Path) -> Iterator[Row]:
    for name, across in ENCODERS.items():
        across = 48 if DEVICE == "cuda" else across
        make = inputs.bare_jpeg_slide if BARE else partial(inputs.jpeg_slide, tile=256)
        path = make(folder, across * 512, 0.25)
        coords = np.array([(512 * x, 512 * y) for y in range(across) for x in range(across)])
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
            yield _row(name, path, coords, pool)


def _row(name: str, path: Path, coords: np.ndarray, pool: ProcessPoolExecutor) -> Row:
    model = _backbone(name).to(DEVICE)
    found: dict[str, Any] = {}

    def ours(precision: str) -> float:
        shares = np.array_split(coords, WORKERS)
        results = list(pool.map(partial(_embed, name, precision, path), shares))
        found[precision] = np.concatenate([features for features, _ in results]), results[0][1]
        return len(coords)

    @torch.inference_mode()
    def usual() -> float:
        loader = DataLoader(
            _Tiles(path, coords), 32, num_workers=CORES, pin_memory=DEVICE == "cuda"
        )
        found[PLAIN] = torch.cat([model(batch.to(DEVICE)).cpu() for batch in loader])
        return len(coords)

    contenders: dict[str, Callable[[], float]] = {
        OURS: partial(ours, "auto"),
        PLAIN: usual,
        "milbench in float32": partial(ours, "float32"),
    }
    if peers.installed("lazyslide"):
        contenders["LazySlide"] = peers.lazyslide_embedder(path, model, CORES)
    rates = race(contenders, rounds=2)

    features, notes = found["auto"]
    cosine = torch.cosine_similarity(torch.from_numpy(features), found[PLAIN]).min()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros(1, 3, 256, 256, device=DEVICE))
    peak = WORKERS * apart(_one_core_rate, notes[0])
    share = rates[OURS] * counter.get_total_flops() / peak
    notes += [f"least cosine {cosine:.4f}", f"{share:.0%} of {peak / 1e9:,.0f} GFLOP/s"]
    return Row(f"Embedding: {name}, 40x JPEG", "tiles/s", rates, notes)


class _Tiles(Dataset[torch.Tensor]):
    def __init__(self, path: Path, coords: np.ndarray) -> None:
        reader = plain.tifffile_reader if BARE else plain.openslide_reader
        self.read, self.coords = reader(path, 512), coords
        normalise = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
        self.transform = transforms.Compose([transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(self.read(*self.coords[index].tolist()))


def _backbone(name: str) -> torch.nn.Module:
    # A GPU machine may have no network, and speed does not depend on the weights' values there.
    torch.manual_seed(0)
    return timm.create_model(name, pretrained=DEVICE == "cpu", num_classes=0).eval()


@cache
def _embedder(name: str, precision: str) -> Embedder:
    prepare_process()
    cv2.setNumThreads(1)
    colours: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    encoder = TimmEncoder(architecture=name, args={}, input_size=None, **colours)
    encoder.backbone.load_state_dict(_backbone(name).state_dict())
    return Embedder(encoder, 256, DEVICE, CORES // WORKERS, precision)


def _embed(
    name: str, precision: str, path: Path, coords: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    embedder = _embedder(name, precision)
    notes = [embedder.precision]
    with tifffile.TiffFile(path) as tiff, peak_memory(notes):
        level = JpegLevel(tiff.pages.first, 2, 256)
        batches = embedder.embed(lambda x, y, out: level.read(x // 2, y // 2, out), coords)
        features = np.concatenate(list(batches))
    return features, notes


def _one_core_rate(precision: str) -> float:
    prepare_process()
    return product_rate(getattr(torch, precision))
