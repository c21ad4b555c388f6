"""The published encoders that `presets.yaml` describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from milbench.features.encoder import IMAGENET_MEAN, IMAGENET_STD, Pooling


@dataclass(frozen=True, kw_only=True)
class Preset:
    summary: str
    repository: str
    architecture: str | None = None
    """timm's name for it. None for a transformers model."""
    args: dict[str, Any] = field(default_factory=dict)
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    tile: int = 256
    mpp: float = 0.5
    input_size: int = 224
    crop: float = 1.0
    interpolation: str = "bicubic"
    pooling: Pooling = "class"
    width: int
    licence: str
    gated: bool = False

    @property
    def recipe(self) -> dict[str, Any]:
        names = ("mean", "std", "input_size", "crop", "interpolation", "pooling")
        return {name: getattr(self, name) for name in names}

    def tiling(self, given: dict[str, Any]) -> dict[str, Any]:
        """Its own tiles. Where it sees them unresized, they follow a `given` size or crop."""
        own = self.recipe | given
        size = round(own["input_size"] / own["crop"]) if self.tile == self.input_size else self.tile
        return {"size": size, "mpp": self.mpp}

    @property
    def terms(self) -> str:
        access = "Gated: ask for access" if self.gated else "Check it"
        return f"Licence: {self.licence}. {access} at https://huggingface.co/{self.repository}"


@cache
def presets() -> dict[str, Preset]:
    stored = YAML(typ="safe").load(Path(__file__).with_name("presets.yaml"))
    return {name: Preset(**fields) for name, fields in stored.items()}
