"""What turns tiles into feature vectors."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from milbench.errors import Refusal, some
from milbench.features.old_torch_files import loadable

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PATCH_KERNEL = "patch_embed.proj.weight"
Pooling = Literal["class", "mean", "class+mean"]


class Encoder(nn.Module):
    """Built as `Encoder(**options)`; `forward` maps normalised (B, 3, H, W) tiles to (B, D)."""

    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    input_size: int | None = None
    """The whole tile is resized to this side; None takes tiles as they are."""
    interpolation: str = "bicubic"
    """Of that resizing; or "bilinear"."""


class LibraryEncoder(Encoder):
    """A library's network, with its input recipe and pooling. Its weights are loaded afterwards.

    The network sees the central share `crop` of a tile's side, as `input_size` pixels if given.
    """

    backbone: Any

    def __init__(
        self,
        *,
        mean: Sequence[float],
        std: Sequence[float],
        input_size: int | None = None,
        crop: float = 1.0,
        interpolation: str = "bicubic",
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__()
        self.mean, self.std, self.interpolation = mean, std, interpolation
        self.input_size = input_size and round(input_size / crop)  # before the crop
        self.crop, self.pooling = crop, pooling

    def forward(self, tiles: Tensor) -> Tensor:
        side = round(tiles.shape[-1] * self.crop)
        start = (tiles.shape[-1] - side) // 2
        return self.encode(tiles[..., start : start + side, start : start + side])

    def encode(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def load_weights(self, checkpoint: Path) -> None:
        raise NotImplementedError

    @property
    def has_class_token(self) -> bool:
        names = (name for name, _ in self.backbone.named_parameters())
        return any(name.endswith(("cls_token", "class_embedding")) for name in names)

    def check_pooling(self) -> None:
        if "class" in (self.pooling or "") and not self.has_class_token:
            raise Refusal("this network has no class token. Use `pooling: mean`, or leave it out.")

    def pool(self, tokens: Tensor, leading: int) -> Tensor:
        """(B, T, D) to a vector. The leading tokens are the class token and any registers."""
        if self.pooling == "class":
            return tokens[:, 0]
        mean = tokens[:, leading:].mean(1)
        return torch.cat([tokens[:, 0], mean], 1) if self.pooling == "class+mean" else mean

    def within_backbone(self, keys: Iterable[str]) -> list[str]:
        """Without those of parts that were left off whole, such as a head or a last stage."""
        parts = {name.partition(".")[0] for name in self.backbone.state_dict()}
        return [key for key in keys if key.partition(".")[0] in parts]


def refuse_misfit(checkpoint: Path, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    if missing or unexpected:
        raise Refusal(
            f"{checkpoint.name} does not fit the architecture. Missing: "
            f"{some(missing, 3) or 'none'}. Not expected: {some(unexpected, 3) or 'none'}. "
            "Check `name` and `args`."
        )


class TimmEncoder(LibraryEncoder):
    """A timm architecture without its classifier."""

    name = "timm"

    def __init__(self, *, architecture: str, args: dict[str, Any], **recipe: Any) -> None:
        import timm  # over a second, which a study of ready-made features need not wait

        super().__init__(**recipe)
        # Layers for which timm has no name. Instance norm is DSMIL's choice.
        if args.get("norm_layer") == "instancenorm":
            args = args | {"norm_layer": nn.InstanceNorm2d}
        if args.get("mlp_layer") == "SwiGLUPacked":
            args = args | {"mlp_layer": timm.layers.SwiGLUPacked}
        self.truncated = bool(args.get("features_only"))
        args = args | {"num_classes": 0, "pretrained": False}
        self.backbone = timm.create_model(architecture, **args)
        self.check_pooling()

    def encode(self, pixels: Tensor) -> Tensor:
        if self.truncated:
            maps = self.backbone(pixels)[-1]
        elif self.pooling:
            maps = self.backbone.forward_features(pixels)
        else:
            maps = self.backbone(pixels)
            if maps.ndim < 4:
                return maps[:, 0] if maps.ndim == 3 else maps  # unpooled: the class token
        if maps.ndim == 3:
            return self.pool(maps, getattr(self.backbone, "num_prefix_tokens", 0))
        if getattr(self.backbone, "output_fmt", None) != "NHWC":
            maps = maps.movedim(1, -1)
        return self.pool(maps.flatten(1, 2), 0)

    def load_weights(self, checkpoint: Path) -> None:
        """timm's own loader turns lenient when the classifier is dropped; this one never does."""
        import timm

        model = self.backbone
        with loadable(checkpoint) as file:
            state = timm.models.load_state_dict(file, weights_only=True)
        # timm's conversion would resample the kernel of a network with other patches.
        given, own = (weights.get(PATCH_KERNEL) for weights in (state, model.state_dict()))
        if given is not None and own is not None and given.numel() != own.numel():
            refuse_misfit(checkpoint, [f"patches of {own.shape[-1]} px"], [str(list(given.shape))])
        if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
            state = convert(state, model)
        classifier = model.pretrained_cfg.get("classifier") or ()
        heads = [classifier] if isinstance(classifier, str) else classifier
        missing, unexpected = model.load_state_dict(state, strict=False)
        unexpected = [key for key in unexpected if key.rpartition(".")[0] not in heads]
        refuse_misfit(
            checkpoint, missing, self.within_backbone(unexpected) if self.truncated else unexpected
        )
