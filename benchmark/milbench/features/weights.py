"""Turns a study's encoder into a spec, from which any node can rebuild it with its weights."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from safetensors.torch import load_model, save_model

from milbench.components import Component
from milbench.errors import Refusal, describe
from milbench.features import networks
from milbench.features.encoder import Encoder, LibraryEncoder, Pooling
from milbench.features.networks import HUB_PREFIXES, TRANSFORMERS_PREFIX
from milbench.features.simclr import SimCLR
from milbench.features.transformers_encoder import shards_of
from milbench.options import Option
from milbench.storage import Digests, content_key, file_digest, intact, sealed

Colour = tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class TimmSettings:
    """A preset, a timm name, hf-hub:owner/repository or transformers:owner/repository."""

    weights: Annotated[
        Path | None, Option("a local checkpoint of the named network, or its downloaded folder")
    ] = None
    args: Annotated[
        dict[str, Any], Option("passed to timm.create_model, or set in a transformers config")
    ] = field(default_factory=dict)
    mean: Annotated[Colour | None, Option("replaces the encoder's own RGB mean")] = None
    std: Annotated[Colour | None, Option("replaces the encoder's own RGB std")] = None
    input_size: Annotated[
        int | None, Option("the side in pixels that the network is given", ge=16, le=4096)
    ] = None
    crop: Annotated[
        float | None,
        Option("the central share of a tile's side that it sees; 1 is all", ge=0.25, le=1),
    ] = None
    pooling: Annotated[
        Pooling | None,
        Option("class (the class token), mean (of the patches) or class+mean (both, joined)"),
    ] = None
    simclr: Annotated[SimCLR | None, Option("train it on tiles first, without labels")] = None

    def __post_init__(self) -> None:
        if self.std and min(self.std) <= 0:
            raise Refusal("`std` must be above 0.")

    @property
    def recipe(self) -> dict[str, Any]:
        """What replaces parts of the encoder's own."""
        names = ("mean", "std", "input_size", "crop", "pooling")
        return {name: value for name in names if (value := getattr(self, name))}


@dataclass(frozen=True, kw_only=True)
class Shortcuts:
    precision: Annotated[
        Literal["auto", "float32"], Option("auto uses 16 bits where they are faster and faithful")
    ] = "auto"
    decode: Annotated[
        Literal["exact", "rough"],
        Option("rough reads 40x JPEG faster, and moves features a little"),
    ] = "exact"


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder that can be rebuilt, on any node, from the copy of its weights in the store."""

    component: Component[Encoder]
    key: str
    checkpoint: Path | None
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    simclr: SimCLR | None = None
    """If set, `key` is that of the weights that it starts from."""
    remarks: list[str] = field(default_factory=list)
    """What users should know before they start: licence, gating, a crop."""
    name: str = ""
    """The preset's, the network's or the class's, for feature files to state."""
    tiling: dict[str, Any] = field(default_factory=dict)
    """A preset's tile size and resolution, which apply where a study states none."""

    def from_source(self) -> Encoder:
        """Build it from the user's or the hub's weights. Refuses weights that do not fit."""
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                encoder = self.component.build()
            if self.checkpoint is not None:
                assert isinstance(encoder, LibraryEncoder)
                encoder.load_weights(self.checkpoint)
        except Refusal:
            raise
        except Exception as error:  # the libraries and the user's own class can raise anything
            if self.checkpoint and "weights_only" in str(error):
                raise Refusal(
                    f"{self.checkpoint.name} is not a file of plain weights. It may be a Git LFS "
                    "pointer, or hold objects that could run code. Download it whole, or save only "
                    "its state dict."
                ) from error
            raise Refusal(f"cannot build it or load its weights ({describe(error)})") from error
        if isinstance(encoder, LibraryEncoder) and encoder.input_size:
            _try_one_tile(encoder.eval(), encoder.input_size)
        return encoder.eval()

    def export(self, path: Path) -> None:
        """Store the weights once, so that nodes need neither the network nor the user's cache."""
        if not intact(path):
            save_encoder(self.from_source(), path)

    def from_export(self, path: Path) -> Encoder:
        encoder = self.component.build()
        load_model(encoder, path)
        return encoder.eval()


@torch.no_grad()
def _try_one_tile(encoder: Encoder, side: int) -> None:
    try:
        encoder(torch.zeros(1, 3, side, side))
    except Exception as error:  # each network objects in its own way
        raise Refusal(f"it fails on a tile ({describe(error)}). Check `input_size`.") from error


def save_encoder(encoder: Encoder, path: Path) -> None:
    with sealed(path) as temporary:
        save_model(encoder, str(temporary))


def own_encoder(component: Component[Encoder]) -> EncoderSpec:
    """A user's class loads its own weights, so the key holds what it ends up with."""
    spec = EncoderSpec(component, "", None, name=component.reference)
    digest = hashlib.sha256()
    for tensor in spec.from_source().state_dict().values():
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return replace(spec, key=content_key(component.identity, digest.hexdigest()))


def is_own_class(name: str) -> bool:
    return ":" in name and not name.startswith((*HUB_PREFIXES, TRANSFORMERS_PREFIX))


def named_encoder(
    name: str, settings: TimmSettings, digests: Digests, folder: Path = Path()
) -> EncoderSpec:
    """Fetches the weights, unless they are local or cached. `folder` is the study file's."""
    if settings.weights and not settings.weights.exists():
        raise Refusal(f"the weights {settings.weights} do not exist.")
    network = networks.find(name, settings.args, settings.recipe, settings.weights, folder)
    try:
        options = json.loads(json.dumps(network.options | settings.recipe))
    except TypeError as error:
        raise Refusal(f"`args` must be plain values ({describe(error)}).") from error
    component: Component[Encoder] = Component.of(network.kind, **options)
    remarks = [*network.remarks, *_field_of_view(options.get("crop", 1))]
    spec = EncoderSpec(
        component,
        "",
        None,
        simclr=settings.simclr,
        remarks=remarks,
        name=network.name,
        tiling=network.tiling,
    )
    if settings.simclr and settings.simclr.start == "random":
        if settings.weights:
            raise Refusal("SimCLR starts from `weights` only with `start: pretrained`.")
        return replace(spec, key=content_key(component.identity))
    checkpoint = network.fetch()
    contents = [_digest(shard, digests) for shard in shards_of(checkpoint)]
    return replace(spec, key=content_key(component.identity, *contents), checkpoint=checkpoint)


def _field_of_view(crop: float) -> list[str]:
    remark = (
        f"Its recipe crops each tile to the central {crop:.1%} of its side, so it sees "
        f"{crop**2:.0%} of the area. `crop: 1` shows it all."
    )
    return [remark] if crop < 1 else []


def _digest(file: Path, digests: Digests) -> str:
    if not file.is_file():
        raise Refusal(f"the weights file {file} does not exist.")
    stamp = digests.stamp(file)
    digests.remember(stamp, digest := digests.recall(stamp) or file_digest(file))
    return digest
