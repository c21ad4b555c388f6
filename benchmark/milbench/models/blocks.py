"""Pieces that several models share. Tiles lie along axis 1."""

import torch
from torch import Tensor, nn
from torch.nn import functional


# torch's float32 products go through MKL, which runs at half speed on AMD's AVX-512 cores.
# Its convolutions go through oneDNN, which does not, but takes longer to set up.
ONEDNN_IS_FASTER = torch.cpu.get_capabilities().get(
    "avx512_f"
) and torch.cpu.get_capabilities().get("sse4a")
ONEDNN_FROM_TILES = 160


class TileLinear(nn.Linear):
    """A linear layer for (B, N, D) tiles, by the faster route for their number."""

    def forward(self, input: Tensor) -> Tensor:
        many = input.ndim == 3 and input.shape[1] >= ONEDNN_FROM_TILES
        if not (many and ONEDNN_IS_FASTER and input.is_cpu):
            return functional.linear(input, self.weight, self.bias)
        # Dilation does nothing to a 1 × 1 kernel, except to make torch choose oneDNN.
        image, kernel = input[:, :, None].permute(0, 3, 1, 2), self.weight[:, :, None, None]
        return functional.conv2d(image, kernel, self.bias, dilation=2)[..., 0].mT


def hide_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """Put −∞ in the padding rows of (B, N, K) values, ahead of a softmax or a maximum."""
    return values if mask is None else values.masked_fill(~mask[..., None], -torch.inf)


def take_tiles(values: Tensor, indices: Tensor) -> Tensor:
    """Rows (B, K) of (B, N, D) values, as (B, K, D)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


def for_predicted_class(tile_values: Tensor, logits: Tensor) -> Tensor:
    """From (B, N, C) values, the column of each bag's predicted class."""
    predicted = logits.argmax(-1)[:, None, None]
    return tile_values.gather(2, predicted.expand(-1, tile_values.shape[1], 1)).squeeze(2)


def dropout(values: Tensor, noise: Tensor | None, rate: float) -> Tensor:
    """Dropout from the run's own noise, so that a run draws the same alone and in a stack."""
    return values if noise is None else values * ((noise >= rate) / (1 - rate))


class Attention(nn.Module):
    """Attention logits w·tanh(Vh), or w·(tanh(Vh) ⊙ σ(Uh)) when gated: (B, N, 1)."""

    def __init__(self, width: int, hidden: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        # V and U are one layer: one wide product is faster than two narrow ones.
        self.project = TileLinear(width, 2 * hidden if gated else hidden)
        self.score = nn.Linear(hidden, 1)

    def forward(self, tiles: Tensor) -> Tensor:
        hidden = self.project(tiles)
        if not self.gated:
            return self.score(hidden.tanh())
        content, gate = hidden.chunk(2, -1)
        return self.score(content.tanh() * gate.sigmoid())
