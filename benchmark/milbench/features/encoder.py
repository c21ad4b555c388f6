"""What turns tiles into feature vectors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Encoder(nn.Module):
    """Built as `Encoder(**options)`; `forward` maps normalised (B, 3, H, W) tiles to (B, D)."""

    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    input_size: int | None = None
    """The whole tile is resized to this side; None takes tiles as they are. Nothing is cropped."""


class TimmEncoder(Encoder):
    """A timm architecture without its classifier. Its weights are loaded afterwards."""

    def __init__(
        self,
        *,
        architecture: str,
        args: dict[str, Any],
        mean: Sequence[float],
        std: Sequence[float],
        input_size: int | None,
    ) -> None:
        import timm  # over a second, which a study of ready-made features need not wait

        super().__init__()
        self.mean, self.std, self.input_size = mean, std, input_size
        if args.get("norm_layer") == "instancenorm":  # DSMIL's choice, for which timm has no name
            args = args | {"norm_layer": nn.InstanceNorm2d}
        self.backbone = timm.create_model(architecture, **{**args, "num_classes": 0})

    def forward(self, tiles: Tensor) -> Tensor:
        features = self.backbone(tiles)
        return features[:, 0] if features.ndim == 3 else features  # unpooled: the class token
