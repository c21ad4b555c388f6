"""SimCLR's random views of tiles, made for a whole batch at once, on its device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

BLUR_TAPS = 13
RGB_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))

Uniform = Callable[[float, float], Tensor]
"""One draw for each tile of the batch, shaped (B, 1, 1, 1)."""


def random_views(tiles: Tensor, size: int, jitter: float, generator: torch.Generator) -> Tensor:
    """Crop, flip, jitter, grey and blur (B, H, W, 3) bytes into (B, 3, size, size) in [0, 1]."""

    def uniform(low: float, high: float) -> Tensor:
        draws = torch.rand(len(tiles), 1, 1, 1, generator=generator)
        return (low + (high - low) * draws).to(tiles.device)

    views = _crop_and_flip(tiles.permute(0, 3, 1, 2) / 255, size, uniform)
    if jitter:
        views = torch.where(uniform(0, 1) < 0.8, _jitter(views, jitter, uniform), views)
        views = torch.where(uniform(0, 1) < 0.2, _grey(views), views)
    return torch.where(uniform(0, 1) < 0.5, _blur(views, uniform(0.1, 2)), views)


def _crop_and_flip(images: Tensor, size: int, uniform: Uniform) -> Tensor:
    area, ratio = uniform(0.08, 1), uniform(math.log(3 / 4), math.log(4 / 3)).exp()
    width, height = (area * ratio).sqrt().clamp(max=1), (area / ratio).sqrt().clamp(max=1)
    x, y = uniform(-1, 1) * (1 - width), uniform(-1, 1) * (1 - height)
    flipped, zero = torch.where(uniform(0, 1) < 0.5, -width, width), torch.zeros_like(x)
    affine = torch.cat([flipped, zero, x, zero, height, y], 1).view(-1, 2, 3)
    grid = functional.affine_grid(affine, [len(images), 3, size, size], align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _jitter(images: Tensor, strength: float, uniform: Uniform) -> Tensor:
    brightness, contrast, saturation = (uniform(1 - strength, 1 + strength) for _ in range(3))
    images = (images * brightness).clamp(0, 1)
    images = _grey(images).mean((2, 3), keepdim=True).lerp(images, contrast).clamp(0, 1)
    images = _grey(images).lerp(images, saturation).clamp(0, 1)
    # A change of hue turns the colours about the grey axis.
    angle = 2 * math.pi * uniform(-strength / 4, strength / 4)
    one, zero, cos, sin = torch.ones_like(angle), torch.zeros_like(angle), angle.cos(), angle.sin()
    turn = torch.cat([one, zero, zero, zero, cos, -sin, zero, sin, cos], 1).view(-1, 3, 3)
    to_yiq = images.new_tensor(RGB_TO_YIQ)
    return (to_yiq.inverse() @ turn @ to_yiq @ images.flatten(2)).view(images.shape).clamp(0, 1)


def _grey(images: Tensor) -> Tensor:
    return (images * images.new_tensor(RGB_TO_YIQ[0])[:, None, None]).sum(1, keepdim=True)


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    offsets = torch.arange(BLUR_TAPS, device=images.device) - BLUR_TAPS // 2
    kernels = (-0.5 * (offsets / sigma) ** 2).softmax(-1).repeat_interleave(3, 0)
    planes = functional.pad(images, [BLUR_TAPS // 2] * 4, mode="reflect").flatten(0, 1)[None]
    for kernel in (kernels, kernels.mT):
        planes = functional.conv2d(planes, kernel, groups=len(kernels))
    return planes.reshape(images.shape)
