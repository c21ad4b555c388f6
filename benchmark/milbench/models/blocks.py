"""Pieces that several models share. Tiles lie along axis 1."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# torch's float32 products and tanh go through MKL, which is slow on AMD's AVX-512 cores (SSE4a
# is AMD's mark). The detours below are twice as fast there, once a bag has enough tiles.
MKL_IS_SLOW = all(map(torch.cpu.get_capabilities().get, ("avx512_f", "sse4a")))
DETOUR_FROM_TILES = 160


def _avoid_mkl(tiles: Tensor) -> bool:
    return MKL_IS_SLOW and tiles.ndim == 3 and tiles.shape[1] >= DETOUR_FROM_TILES and tiles.is_cpu


class TileLinear(nn.Linear):
    """A linear layer for (B, N, D) tiles."""

    def forward(self, input: Tensor, spare_columns: bool = False) -> Tensor:
        """With `spare_columns`, it may add columns of zeros, which the next such layer ignores."""
        if torch.is_autocast_enabled(input.device.type):
            return self._aligned(input)[..., : None if spare_columns else self.out_features]
        if not _avoid_mkl(input):
            return functional.linear(input, self.weight, self.bias)
        # Dilation does nothing to a 1 × 1 kernel, except to make torch choose oneDNN.
        image, kernel = input[:, None].permute(0, 3, 1, 2), self.weight[:, :, None, None]
        result = functional.conv2d(image, kernel, self.bias, dilation=2)
        return result.permute(0, 2, 3, 1).squeeze(1)

    def _aligned(self, input: Tensor) -> Tensor:
        """A GPU's fast 16-bit products need widths that are multiples of 8."""
        rows, columns = -self.out_features % 8, input.shape[-1] - self.in_features
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if rows or columns:
            weight = functional.pad(weight, (0, columns, 0, rows))
            bias = None if bias is None else functional.pad(bias, (0, rows))
        return functional.linear(input, weight, bias)


class TileTanh(nn.Module):
    """tanh for (B, N, D) tiles."""

    def forward(self, tiles: Tensor) -> Tensor:
        return (2 * tiles).sigmoid_().mul(2).sub_(1) if _avoid_mkl(tiles) else tiles.tanh()


def hide_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """Put −∞ in the padding rows of (B, N, K) values, ahead of a softmax or a maximum."""
    return values if mask is None else values.masked_fill(~mask[..., None], -torch.inf)


def take_tiles(values: Tensor, indices: Tensor) -> Tensor:
    """Rows (B, K) of (B, N, D) values, as (B, K, D)."""
    if len(values) > 1:
        indices = (
            indices + torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
        )
    return functional.embedding(indices, values.flatten(0, 1))  # whole rows, unlike a gather


def for_predicted_class(tile_values: Tensor, logits: Tensor) -> Tensor:
    """From (B, N, C) values, the column of each bag's predicted class."""
    predicted = logits.argmax(-1)[:, None, None]
    return tile_values.gather(2, predicted.expand(-1, tile_values.shape[1], 1)).squeeze(2)


@torch.no_grad()
def class_margins(head: nn.Module, tiles: Tensor, logits: Tensor) -> Tensor:
    """How far a head, applied to each tile alone, favours its bag's predicted class."""
    tile_logits = head(tiles)
    return for_predicted_class(tile_logits - tile_logits.mean(-1, keepdim=True), logits)


def pad_tokens(values: Tensor, taps: int) -> Tensor:
    """Zeros around axis -2, for a convolution along it.

    Do not leave this to the convolution: with padding of its own, oneDNN's long depthwise kernels
    can get a wrong weight gradient (seen in torch 2.14, with 33 taps on 256 tokens).
    """
    return functional.pad(values, (0, 0, taps // 2, taps // 2))


def xavier(model: nn.Module, draw: Callable[[Tensor], Tensor] = nn.init.xavier_normal_) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            draw(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def dropout(values: Tensor, noise: Tensor | None, rate: float) -> Tensor:
    """Dropout from the run's own noise, so that a run draws the same alone and in a stack."""
    return values if noise is None else values * ((noise >= rate) / (1 - rate))


class AttentionHead(nn.Module):
    """Attention pooling, and a linear head on the pooled tiles.

    a = softmax_i(w·tanh(V h_i)), with tanh(V h_i) ⊙ σ(U h_i) when gated; logits = W Σ a_i h_i.
    """

    def __init__(self, width: int, hidden: int, classes: int, gated: bool) -> None:
        super().__init__()
        # W Σ a_i h_i = Σ a_i W h_i, so W, V and U can be one layer, and share one product.
        self.widths = [classes, hidden, hidden] if gated else [classes, hidden]
        self.project = TileLinear(width, sum(self.widths))
        self.tanh = TileTanh()
        self.score = nn.Linear(hidden, 1)

    def forward(self, tiles: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Logits (B, C), and attention (B, N)."""
        tile_logits, content, *gate = self.project(tiles).split(self.widths, -1)
        hidden = self.tanh(content) * gate[0].sigmoid() if gate else self.tanh(content)
        attention = hide_padding(self.score(hidden), mask).squeeze(2).softmax(1)
        return (attention[..., None] * tile_logits).sum(1), attention


class GatedAttention(nn.Module):
    """Attention logits w_k·(tanh(V h) ⊙ σ(U h)) for several branches k, as (B, branches, N)."""

    def __init__(self, width: int, hidden: int, branches: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.project = TileLinear(width, 2 * hidden)
        self.tanh, self.dropout = TileTanh(), nn.Dropout(dropout)
        self.score = nn.Linear(hidden, branches)

    def forward(self, tiles: Tensor) -> Tensor:
        content, gate = self.project(tiles).chunk(2, -1)
        return self.score(self.dropout(self.tanh(content)) * self.dropout(gate.sigmoid())).mT
