"""The generator and the discriminator of square maps of features. Without classes, they take no
label."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

NOISE, EMBEDDING, SMALLEST = 128, 32, 4


class Generator(nn.Module):
    def __init__(self, features: int, classes: int, size: int = 32, width: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, EMBEDDING) if classes else None
        layers: list[nn.Module] = [
            nn.Linear(NOISE + (EMBEDDING if classes else 0), width * SMALLEST**2),
            nn.Unflatten(1, (width, SMALLEST, SMALLEST)),
        ]
        for _ in range(int(math.log2(size // SMALLEST))):
            layers += [nn.GroupNorm(8, width), nn.ReLU()]
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
        layers += [nn.GroupNorm(8, width), nn.ReLU(), nn.Conv2d(width, features, 1)]
        self.layers = nn.Sequential(*layers)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        """(B, features, size, size)"""
        return self.layers(
            torch.cat([noise, self.embedding(labels)], 1) if self.embedding else noise
        )


class Discriminator(nn.Module):
    def __init__(self, features: int, classes: int, size: int = 32, width: int = 256) -> None:
        super().__init__()
        self.classes = classes
        channels = width // 2
        layers: list[nn.Module] = [nn.Conv2d(features + classes, channels, 1), nn.LeakyReLU(0.2)]
        for halving in range(int(math.log2(size // SMALLEST))):
            wider = width if halving else channels
            layers += [nn.Conv2d(channels, wider, 4, stride=2, padding=1), nn.LeakyReLU(0.2)]
            channels = wider
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * SMALLEST**2, 1))

    def forward(self, maps: Tensor, labels: Tensor) -> Tensor:
        """(B,): 1 for real, and 0 for generated."""
        if self.classes:
            planes = functional.one_hot(labels, self.classes).to(maps.dtype)[:, :, None, None]
            maps = torch.cat([maps, planes.expand(-1, -1, *maps.shape[2:])], 1)
        return self.layers(maps)[:, 0]
