"""The baselines: the same work, written the usual way."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class DSMIL(nn.Module):
    def __init__(self, width: int, classes: int, linear: bool = True, weight: float = 0.5) -> None:
        super().__init__()
        self.weight = weight
        self.instance = nn.Linear(width, classes)
        deep = [] if linear else [nn.ReLU(), nn.Linear(128, 128), nn.Tanh()]
        self.query = nn.Sequential(nn.Linear(width, 128), *deep)
        self.head = nn.Linear(classes * width, classes)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        instance_logits, critical = self.instance(x).max(0)
        q = self.query(x)
        attention = (q @ q[critical].T / 128**0.5).softmax(0)
        return self.head((attention.T @ x).flatten()), instance_logits

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        embedding, instance = (functional.binary_cross_entropy_with_logits(z, y) for z in self(x))
        return (1 - self.weight) * embedding + self.weight * instance


class GatedABMIL(nn.Module):
    def __init__(self, width: int, classes: int, hidden: int = 500, attention: int = 128) -> None:
        super().__init__()
        self.embed = nn.Linear(width, hidden)
        self.v, self.u = nn.Linear(hidden, attention), nn.Linear(hidden, attention)
        self.w = nn.Linear(attention, 1)
        self.head = nn.Linear(hidden, classes)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.embed(x).relu()
        a = self.w(self.v(h).tanh() * self.u(h).sigmoid()).softmax(0)
        return functional.cross_entropy(self.head(a.T @ h), y[None])


class CLAM(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))
        self.v = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.u = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.w, self.head = nn.Linear(256, 1), nn.Linear(512, classes)
        self.instance_heads = nn.ModuleList(nn.Linear(512, 2) for _ in range(classes))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.embed(x)
        a = self.w(self.v(h) * self.u(h)).softmax(0)
        ends = h[torch.cat([a[:, 0].topk(8).indices, (-a[:, 0]).topk(8).indices])]
        is_top = (torch.arange(16, device=x.device) < 8).long()
        instances = functional.cross_entropy(self.instance_heads[int(y.argmax())](ends), is_top)
        return 0.7 * functional.cross_entropy(self.head(a.T @ h), y[None]) + 0.3 * instances


def mixup(arm: str, bags: Sequence[Tensor], targets: Tensor, i: int) -> tuple[Tensor, Tensor]:
    """One of the five arms of the MixUp-MIL study, which shuffles the tiles in all of them."""
    x, y = bags[i], targets[i]
    n, device = len(x), x.device
    if arm in ("linear", "multilinear"):
        first, second = torch.randint(n, (2, n), device=device)
        alpha = torch.rand(
            n, x.shape[1] if arm == "multilinear" else 1, device=device, dtype=x.dtype
        )
        return alpha * x[first] + (1 - alpha) * x[second], y
    if arm == "none":
        return x, y
    partners = (targets @ y).nonzero()[:, 0] if arm == "same_class" else range(len(bags))
    j = int(partners[np.random.default_rng().integers(len(partners))])
    share = float(torch.rand(()))
    mixed = share * x + (1 - share) * bags[j][torch.randperm(n, device=device)]
    return mixed, share * y + (1 - share) * targets[j]


def train(
    model: Any, bags: Sequence[Tensor], targets: Tensor, epochs: int, arm: str = "none"
) -> None:
    """One bag per step, with Adam."""
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)
    for _ in range(epochs):
        total = 0.0
        for i in torch.randperm(len(bags)).tolist():
            optimizer.zero_grad()
            loss = model.loss(*mixup(arm, bags, targets, i))
            loss.backward()
            optimizer.step()
            total += loss.item()


def train_in_16_bits(model: Any, bags: Iterable[Tensor], arm: str) -> None:
    """One bag per step, with Adam, under autocast on a GPU. The labels take turns."""
    optimizer, targets = torch.optim.Adam(model.parameters(), 2e-4), torch.eye(2, device="cuda")
    total = 0.0
    for step, bag in enumerate(bags):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model.loss(*mixup(arm, [bag], targets[step % 2][None], 0))
        loss.backward()
        optimizer.step()
        total += loss.item()


def openslide_reader(path: Path, footprint: int) -> Callable[[int, int], np.ndarray]:
    import openslide

    slide = openslide.OpenSlide(path)

    def read(x: int, y: int) -> np.ndarray:
        region = slide.read_region((x, y), 0, (footprint, footprint)).convert("RGB")
        return to_256(np.asarray(region))

    return read


def tifffile_reader(path: Path, footprint: int) -> Callable[[int, int], np.ndarray]:
    """For machines without OpenSlide. Tiles must lie on the stored grid."""
    import tifffile

    page: Any = tifffile.TiffFile(path).pages[0]
    data, side = path.read_bytes(), page.tilewidth
    columns, across = -(-page.imagewidth // side), range(footprint // side)

    def stored(index: int) -> Any:
        stream = np.frombuffer(data, np.uint8, page.databytecounts[index], page.dataoffsets[index])
        return cv2.imdecode(stream, cv2.IMREAD_COLOR_RGB)

    def read(x: int, y: int) -> np.ndarray:
        first = y // side * columns + x // side
        rows = [np.hstack([stored(first + r * columns + c) for c in across]) for r in across]
        return to_256(np.vstack(rows))

    return read


def to_256(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pixels, (256, 256), interpolation=cv2.INTER_AREA)


class Chowder(nn.Module):
    def __init__(self, width: int, classes: int, hidden: int) -> None:
        super().__init__()
        first = [nn.Linear(width, hidden), nn.Sigmoid()] if hidden else []
        self.scorer = nn.Sequential(*first, nn.Linear(hidden or width, classes))
        self.head = nn.Sequential(
            nn.Linear(20, 128), nn.Sigmoid(), nn.Linear(128, 64), nn.Sigmoid(), nn.Linear(64, 1)
        )

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        scores = self.scorer(x).T
        ends = torch.cat([scores.topk(10).values, scores.topk(10, largest=False).values], 1)
        return functional.cross_entropy(self.head(ends).T, y[None])


class Members(nn.ModuleList):
    """An ensemble as a loop over its members."""

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        members: Any = self
        return torch.stack([member.loss(x, y) for member in members]).sum()
