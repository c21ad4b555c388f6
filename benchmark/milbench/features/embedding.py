"""The embedding loop: threads read batches of tiles while the encoder works on earlier ones."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from milbench.errors import SlideError
from milbench.features.encoder import Encoder

ReadTile = Callable[[int, int, np.ndarray], None]
"""Fills an RGB array with the tile whose corner is (x, y)."""

# A CPU is fastest while a batch's activations stay in its cache.
CPU_BATCH, GPU_BATCH = 4, 128


class Embedder:
    """Holds one encoder on one device, for any number of slides."""

    def __init__(
        self, encoder: Encoder, device: str = "cpu", readers: int = 1, precision: str = "auto"
    ) -> None:
        self.device = torch.device(device)
        self.readers = readers
        self.batch_size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH
        self.precision = "float32"
        self._encoder = encoder.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def embed(self, read: ReadTile, coords: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """Features in the order of `coords`, a batch at a time, so that memory stays level."""
        for tiles in self._batches(read, coords, size):
            features = self._encode(tiles).cpu().numpy()
            if not np.isfinite(features).all():
                raise SlideError(
                    "the encoder returned NaN or infinite features. Check its weights."
                )
            yield features

    @torch.inference_mode()
    def _encode(self, tiles: Tensor) -> Tensor:
        pixels = tiles.to(self.device, non_blocking=True).permute(0, 3, 1, 2).float()
        side = self._encoder.input_size
        if side is not None and side != pixels.shape[-1]:
            pixels = functional.interpolate(pixels, (side, side), mode="bicubic", antialias=True)
        mean, std = (
            255 * pixels.new_tensor(x)[:, None, None]
            for x in (self._encoder.mean, self._encoder.std)
        )
        return self._encoder((pixels - mean) / std).float()

    def _batches(self, read: ReadTile, coords: np.ndarray, size: int) -> Iterator[Tensor]:
        def read_batch(corners: np.ndarray) -> Tensor:
            shape = (len(corners), size, size, 3)
            tiles = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            for (x, y), tile in zip(corners.tolist(), tiles.numpy(), strict=True):
                read(x, y, tile)
            return tiles

        with ThreadPoolExecutor(self.readers) as pool:
            ahead: deque[Future[Tensor]] = deque()
            for start in range(0, len(coords), self.batch_size):
                ahead.append(pool.submit(read_batch, coords[start : start + self.batch_size]))
                if len(ahead) > 2 * self.readers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
