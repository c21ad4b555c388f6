"""The embedding loop: batches of tiles are read while the encoder works on earlier ones."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.errors import SlideError
from milbench.features import speedup
from milbench.features.encoder import Encoder

ReadTile = Callable[[int, int, np.ndarray], None]
"""Fills an RGB array with the tile whose corner is (x, y)."""
Adjust = Callable[[np.ndarray], None]
"""Changes a batch of tiles in place, as stain normalisation does."""

# A CPU is fastest while a batch's activations stay in its cache.
CPU_BATCH, GPU_BATCH = 4, 256
TILES_PER_READ = 8


class _Running(NamedTuple):
    tiles: Tensor
    features: Tensor
    done: torch.cuda.Event | None

    def result(self) -> np.ndarray:
        if self.done is not None:
            self.done.synchronize()
        return self.features.numpy()


class Embedder:
    """Holds one encoder on one device, for any number of slides whose tiles have one size."""

    def __init__(
        self,
        encoder: Encoder,
        size: int,
        device: str = "cpu",
        readers: int = 1,
        precision: str = "auto",
    ) -> None:
        self.size, self.device, self.readers = size, torch.device(device), readers
        self.batch_size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH
        self._input_size, self._interpolation = encoder.input_size or size, encoder.interpolation
        self.waited = 0.0
        """Seconds in which the encoder had no tiles to work on."""
        mean, std = (
            torch.tensor(x, device=device)[:, None, None] for x in (encoder.mean, encoder.std)
        )
        self._scale, self._shift = 1 / (255 * std), -mean / std

        encoder = encoder.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        probe = self._normalise(speedup.probe_tiles(size))
        with torch.no_grad(), _true_float32():
            expected = encoder(probe)
            self._exact = speedup.fold_batch_norms(encoder, probe, expected)
        self._half = None
        if precision == "auto":
            self._half = speedup.half_precision(self._exact, probe, expected)

    @property
    def precision(self) -> str:
        return str(self._half.dtype if self._half else torch.float32).removeprefix("torch.")

    def embed(
        self, read: ReadTile, coords: np.ndarray, adjust: Adjust | None = None, alone: bool = False
    ) -> Iterator[np.ndarray]:
        """Features in the order of `coords`, a batch at a time, so that memory stays level.

        With `alone`, one thread reads all tiles, in that order.
        """
        return self.encode(self._batches(read, coords, adjust, 1 if alone else self.readers))

    def embed_parts(self, parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """From tiles that are read elsewhere, in parts of any length."""
        return self.encode(self._joined(parts))

    def encode(self, batches: Iterable[Tensor]) -> Iterator[np.ndarray]:
        """From (B, H, W, 3) bytes. A GPU is given the next batch before the last is awaited."""
        running: deque[_Running] = deque()
        idle = time.monotonic()
        for tiles in batches:
            if all(each.done is None or each.done.query() for each in running):
                self.waited += time.monotonic() - idle
            running.append(self._start(tiles, self._half or self._exact))
            if len(running) > 1 or self.device.type == "cpu":
                yield self._finish(running.popleft())
            idle = time.monotonic()
        yield from map(self._finish, running)

    @torch.inference_mode()
    def _start(self, tiles: Tensor, encoder: nn.Module) -> _Running:
        while True:
            try:
                with _true_float32():
                    parts = [encoder(self._normalise(x)) for x in tiles.split(self.batch_size)]
                features = torch.cat(parts).to("cpu", non_blocking=True)
                on_gpu = self.device.type == "cuda"
                return _Running(
                    tiles, features, torch.cuda.current_stream().record_event() if on_gpu else None
                )
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2

    def _finish(self, running: _Running) -> np.ndarray:
        features = running.result()
        if self._half and not np.isfinite(features).all():  # 16 bits can overflow
            features = self._start(running.tiles, self._exact).result()
        if not np.isfinite(features).all():
            raise SlideError("the encoder returned NaN or infinite features. Check its weights.")
        return features

    def _empty_batch(self, tiles: int) -> Tensor:
        shape = tiles, self.size, self.size, 3
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def _joined(self, parts: Iterable[np.ndarray]) -> Iterator[Tensor]:
        batch, filled = self._empty_batch(self.batch_size), 0
        for part in parts:
            while len(part):
                taken, part = np.split(part, [len(batch) - filled])
                batch.numpy()[filled : (filled := filled + len(taken))] = taken
                if filled == len(batch):
                    yield batch
                    batch, filled = self._empty_batch(self.batch_size), 0
        if filled:
            yield batch[:filled]

    def _normalise(self, tiles: Tensor) -> Tensor:
        """Tiles travel as bytes, a quarter of the size, and become floats where they are used."""
        pixels = tiles.to(self.device, non_blocking=True).permute(0, 3, 1, 2).float()
        if self._input_size != self.size:
            pixels = functional.interpolate(
                pixels, self._input_size, mode=self._interpolation, antialias=True
            )
        return torch.addcmul(self._shift, pixels, self._scale).contiguous(
            memory_format=torch.channels_last
        )

    def _batches(
        self, read: ReadTile, coords: np.ndarray, adjust: Adjust | None, readers: int
    ) -> Iterator[Tensor]:
        """All readers work on the earliest batches, so that the encoder can start at once."""
        step = self.batch_size

        def fill(corners: np.ndarray, tiles: np.ndarray) -> None:
            for (x, y), tile in zip(corners.tolist(), tiles, strict=True):
                read(x, y, tile)
            if adjust is not None:
                adjust(tiles)

        def order(corners: np.ndarray) -> tuple[Tensor, Iterator[None]]:
            tiles = self._empty_batch(len(corners))
            cuts = range(TILES_PER_READ, len(corners), TILES_PER_READ)
            return tiles, pool.map(fill, np.split(corners, cuts), np.split(tiles.numpy(), cuts))

        with ThreadPoolExecutor(readers) as pool:
            orders = (order(coords[at : at + step]) for at in range(0, len(coords), step))
            ahead = deque(islice(orders, math.ceil(2 * readers * TILES_PER_READ / step) + 1))
            while ahead:
                tiles, parts = ahead.popleft()
                list(parts)  # waits for them
                ahead.extend(islice(orders, 1))
                yield tiles


def _true_float32() -> AbstractContextManager[None]:
    """By default, cuDNN's float32 convolutions keep only 10 bits of each input."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
