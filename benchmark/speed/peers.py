"""Other tools, doing the same work. Each is timed only if it is installed."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from speed.plain import to_256

PEERS = ("fastslide", "torchmil", "lazyslide", "torchstain")


def installed(name: str) -> bool:
    return find_spec(name) is not None


def fastslide_reader(path: Path, footprint: int) -> Callable[[int, int], np.ndarray]:
    import fastslide

    slide = fastslide.FastSlide.from_file_path(str(path))
    slide.set_cache(256 * 2**20)  # it has none by default, and is faster with one
    return lambda x, y: to_256(slide.read_region((x, y), 0, (footprint, footprint)).numpy())


class Torchmil(nn.Module):
    """A torchmil model behind the plain loop's interface. It has one output, not two."""

    def __init__(self, name: str, width: int, hidden: int = 0, **options: Any) -> None:
        super().__init__()
        from torchmil import models

        if hidden:
            options["feat_ext"] = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.model = getattr(models, name)(in_shape=(width,), **options)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        first, *rest = self.model.compute_loss(y[1:], x[None])[1].values()
        return sum(rest, first)


def lazyslide_embedder(path: Path, encoder: nn.Module, workers: int) -> Callable[[], float]:
    import lazyslide
    import torch
    from torchvision.transforms import v2
    from wsidata import open_wsi

    slide = open_wsi(path, reader="openslide", store=None)
    lazyslide.pp.tile_tissues(slide, 256, mpp=0.5, tissue_key=None, background_filter=False)
    normalise = v2.Normalize(encoder.pretrained_cfg["mean"], encoder.pretrained_cfg["std"])  # type: ignore[index]
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
    options = {"transform": transform, "num_workers": workers, "pbar": False}
    return lambda: len(
        lazyslide.tl.feature_extraction(
            slide, encoder, model_name="encoder", return_features=True, **options
        )
    )
