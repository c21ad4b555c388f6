"""Makes an encoder faster, by each means that leaves its features as they were."""

import copy
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from milbench.features.encoder import Encoder

# With this much on the probe, real tiles keep a cosine of 0.999 with their float32 features.
MIN_PROBE_COSINE = 0.9997
# Rounding errors in the first layers grow the most, so those are the first to stay in float32.
FLOAT32_SHARES = (0.01, 0.2, 0.45)


class HalfPrecision(nn.Module):
    """A copy of an encoder whose later layers compute in 16 bits."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype, float32_share: float) -> None:
        super().__init__()
        self.encoder, self.dtype = copy.deepcopy(encoder), dtype
        layers = [m for m in self.encoder.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        self.device_type = next(encoder.parameters()).device.type
        for index, layer in enumerate(layers):
            if index < float32_share * len(layers):
                exact = torch.autocast(self.device_type, enabled=False)(layer.forward)
                layer.forward = lambda x, exact=exact: exact(x.float())  # type: ignore[method-assign, misc]
            else:
                layer.to(dtype)  # once, where autocast alone would do it for every batch

    def forward(self, tiles: Tensor) -> Tensor:
        with torch.autocast(self.device_type, self.dtype):
            return self.encoder(tiles).float()


def probe_tiles(size: int) -> Tensor:
    """The same few H&E-coloured textures on every worker, so that all decide alike."""
    generator = torch.Generator().manual_seed(0)
    absorbance = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])  # haematoxylin, eosin
    tiles = []
    for strength in (0.15, 0.5, 1.0, 2.0):
        octaves = (
            torch.randn(1, 2, size // grain, size // grain, generator=generator)
            for grain in (2, 4, 8, 16)
        )
        stains = torch.cat([functional.interpolate(x, size, mode="bicubic") for x in octaves])
        density = strength * (0.3 + 0.25 * stains.sum(0)).relu().permute(1, 2, 0) @ absorbance
        tiles.append(245 * (-density).exp())
    return torch.stack(tiles).to(torch.uint8)


@torch.no_grad()
def fold_batch_norms(encoder: Encoder, probe: Tensor, expected: Tensor) -> Encoder:
    """Merge each batch norm into the convolution declared just before it, if that is right."""
    if not any(type(module) is nn.BatchNorm2d for module in encoder.modules()):
        return encoder
    folded = copy.deepcopy(encoder)
    for parent in list(folded.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            plain = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d
            if plain and conv.out_channels == norm.num_features and norm.track_running_stats:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
                setattr(parent, norm_name, nn.Identity())
    error = (folded(probe) - expected).norm() / expected.norm()
    return folded if error < 1e-3 else encoder


@torch.no_grad()
def half_precision(encoder: Encoder, probe: Tensor, expected: Tensor) -> HalfPrecision | None:
    """The fastest faithful 16-bit form, if the device has one."""
    if probe.is_cuda:
        dtype = torch.float16
    elif torch.cpu.get_capabilities().get("avx512_bf16"):
        dtype = torch.bfloat16
    else:
        return None
    for share in FLOAT32_SHARES if next(encoder.parameters(), None) is not None else ():
        candidate = HalfPrecision(encoder, dtype, share)
        with suppress(RuntimeError, TypeError):  # not every operation has a 16-bit form
            if torch.cosine_similarity(candidate(probe), expected).min() >= MIN_PROBE_COSINE:
                return candidate
    return None
