"""A dataset's slides under one tiling, stain and encoder, and the keys of their features."""

from dataclasses import dataclass, field
from typing import NamedTuple

from milbench.features.weights import EncoderSpec
from milbench.slides import stain as staining
from milbench.slides.stain import Colours, Stain
from milbench.slides.tiling import Tiling
from milbench.storage import content_key
from milbench.study.inventory import Inventory, Source
from milbench.study.schema import Entry

VERSION = 1  # raise it when the same tiles and weights would give other features
READY_MADE = "precomputed"


class StoredBag(NamedTuple):
    key: str
    slides: dict[str, str]
    """The key of each slide's own features, in the order of the bag's rows."""


@dataclass(eq=False)
class FeatureSet:
    dataset: str
    slides: dict[str, Source]
    encoder: Entry[EncoderSpec] | None
    """None for ready-made features."""
    stain: Entry[Stain | None]
    max_tiles: int | None = None
    seed: int = 0
    groups: dict[str, list[str]] = field(default_factory=dict)
    """The slides of each bag."""
    split: str | None = None
    """Set where the stain reference or the encoder is fitted on `training`, this split's slides."""
    training: list[Source] = field(default_factory=list)

    # What has to be fitted is filled in by the features stage. The keys depend on it.
    encoder_key: str | None = None
    reference: Colours | None = None
    failure: str | None = None
    tumour: dict[str, str] = field(default_factory=dict)
    """For each bag with drawn regions, the key of its tiles' shares inside them."""

    @property
    def names(self) -> dict[str, str]:
        encoder = self.encoder.label if self.encoder else READY_MADE
        return {"dataset": self.dataset, "encoder": encoder, "stain": self.stain.label}

    def usable(self) -> dict[str, Source]:
        """The slides whose keys can be known."""
        fitted = (self.encoder_key or not self.encoder) and (self.reference or not self.stain.value)
        if self.failure or not fitted:
            return {}
        return {name: s for name, s in self.slides.items() if s.status == "ok" and s.key}

    def key(self, source: Source) -> str:
        """Of all the slide's features."""
        if self.encoder is None:
            return source.key
        return content_key(source.key, self._embedding, self.encoder.value.shortcuts)

    def made_by(self, tiling: Tiling) -> str:
        """What features must have in common for a model of some to serve for others."""
        return content_key(self._embedding, tiling.mpp, tiling.size, tiling.colour_profile)

    @property
    def _embedding(self) -> list[object]:
        stain = self.stain.value and (staining.VERSION, self.stain.value.name, self.reference)
        return [VERSION, self.encoder_key, stain]

    def bag_key(self, source: Source) -> str:
        """Of those that its bag holds."""
        tiles = source.shape.tiles if source.shape else source.tiles or 0
        if self.max_tiles is None or tiles <= self.max_tiles:
            return self.key(source)
        return content_key(self.key(source), self.max_tiles, self.seed)

    def stored(self, inventory: Inventory) -> dict[str, str]:
        """The key of each slide that the store has."""
        keys = {name: self.bag_key(source) for name, source in self.usable().items()}
        return {name: key for name, key in keys.items() if inventory.header(key)}

    def bags(self, inventory: Inventory) -> dict[str, StoredBag]:
        """Those with at least one stored slide."""
        stored, found = self.stored(inventory), {}
        for name, slides in self.groups.items():
            if own := {slide: stored[slide] for slide in slides if slide in stored}:
                keys = list(own.values())
                found[name] = StoredBag(content_key(keys) if len(keys) > 1 else keys[0], own)
        return found
