"""From 20 slides of uneven size to stored features, on one GPU."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from milbench.components import Component
from milbench.features import store, tile_files
from milbench.features.embedding import Embedder
from milbench.features.encoder import IMAGENET_MEAN, IMAGENET_STD, TimmEncoder
from milbench.features.weights import EncoderSpec, save_encoder
from milbench.pipeline.workers.embedder import EmbedJob, SlideEmbedder
from milbench.runtime.work import Seat
from milbench.slides.reader import Slide
from milbench.slides.tiling import Tiles, Tiling
from milbench.storage import OutputFolder
from speed import inputs
from speed.measure import CORES, OURS, PLAIN, Row, product_rate

ENCODERS = {
    "ViT-L/16": ("vit_large_patch16_224", 224),
    "ViT-H/14": ("vit_huge_patch14_224", 224),
    "ResNet50": ("resnet50", None),
    "ViT-S/16": ("vit_small_patch16_224", 224),
}
TILES_ACROSS = range(32, 72, 2)  # 1,024 to 4,900 tiles a slide
FOOTPRINT, SIZE = 512, 256


def rows(folder: Path) -> Iterator[Row]:
    output, slides = OutputFolder(folder / "embedded"), slides_and_corners(folder)
    for path, coords in slides.items():
        tile_files.write_tiles(output.tiles(path.stem), Tiles(coords, FOOTPRINT, SIZE, 0.5), "")
    for title, (architecture, side) in ENCODERS.items():
        recipe = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "input_size": side}
        component: Component[Any] = Component.of(
            TimmEncoder, architecture=architecture, args={}, **recipe
        )
        yield _row(title, EncoderSpec(component, architecture, None), slides, output)


def slides_and_corners(folder: Path) -> dict[Path, np.ndarray]:
    (folder / "slides").mkdir(exist_ok=True)
    slides = {}
    for across in TILES_ACROSS:
        path = inputs.repeated_slide(folder / "slides", across * FOOTPRINT, 0.25, tile=240)
        slides[path] = FOOTPRINT * np.array([(x, y) for y in range(across) for x in range(across)])
    return slides


def _row(
    title: str, spec: EncoderSpec, slides: dict[Path, np.ndarray], output: OutputFolder
) -> Row:
    with torch.device("cuda"):
        encoder: Any = spec.component.build().eval()
    save_encoder(encoder, output.encoder(spec.key))
    started = time.perf_counter()
    worker = SlideEmbedder(output, output, spec, None, Seat("", "cuda", CORES, 1.0))
    jobs = [EmbedJob(path, Tiling(), path.stem, path.stem, spec.key, "") for path in slides]
    worker(jobs[0])
    starting, started = time.perf_counter() - started, time.perf_counter()
    waiting = sum(worker(job)["waiting"] for job in jobs)
    seconds = time.perf_counter() - started
    del worker

    some = dict(list(slides.items())[2::5])  # one after another, so a few give the rate
    first, coords = next(iter(some.items()))
    plain_features(encoder.backbone, encoder.input_size, first, coords[:64])
    started = time.perf_counter()
    for path, own in some.items():
        with h5py.File(output.root / "plain.h5", "w") as file:
            file["features"] = plain_features(encoder.backbone, encoder.input_size, path, own)
    rates = {
        OURS: sum(map(len, slides.values())) / seconds,
        PLAIN: sum(map(len, some.values())) / (time.perf_counter() - started),
    }

    with FlopCounterMode(display=False) as counter, torch.no_grad():
        encoder(torch.zeros(1, 3, *[encoder.input_size or SIZE] * 2, device="cuda"))
    with Slide(first) as slide:
        exact = Embedder(encoder, SIZE, "cuda", precision="float32")
        expected = np.concatenate(list(exact.embed(slide.view(FOOTPRINT, SIZE).read, coords[:256])))
    found = store.map_features(output.features(first.stem))[0][: len(expected)]
    peak = product_rate(torch.float16)
    notes = [
        f"{rates[OURS] * counter.get_total_flops() / peak:.0%} of {peak / 1e12:.0f} TFLOP/s",
        f"least cosine {torch.cosine_similarity(found, torch.from_numpy(expected)).min():.5f}",
        f"waiting for tiles {waiting / seconds:.0%}",
        f"{starting:.0f} s to start",
    ]
    return Row(f"Embedding: {title}, {len(slides)} 40x JPEG slides", "tiles/s", rates, notes)


@torch.inference_mode()
def plain_features(
    network: torch.nn.Module, side: int | None, path: Path, coords: np.ndarray
) -> np.ndarray:
    """OpenSlide in a loader process per core, and timm under float16 autocast."""
    loader = DataLoader(_Tiles(path, coords, side or SIZE), 64, num_workers=CORES, pin_memory=True)
    with torch.autocast("cuda", torch.float16):
        return torch.cat([network(batch.cuda()).float().cpu() for batch in loader]).numpy()


class _Tiles(Dataset[torch.Tensor]):
    def __init__(self, path: Path, coords: np.ndarray, side: int) -> None:
        import openslide

        self.slide, self.coords, self.side = openslide.OpenSlide(path), coords.tolist(), side
        normalise = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
        self.transform = transforms.Compose([transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, index: int) -> torch.Tensor:
        tile = self.slide.read_region(self.coords[index], 0, (FOOTPRINT, FOOTPRINT)).convert("RGB")
        return self.transform(tile.resize((self.side, self.side), Image.Resampling.BILINEAR))
