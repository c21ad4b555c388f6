import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.models.base import BagByBag, Output
from milbench.models.blocks import TileLinear, pad_tokens

WIDTH, HEADS, LANDMARKS, TAPS = 512, 8, 256, 33


class TransMIL(BagByBag):
    """A transformer with Nyström attention and a class token (Shao et al., NeurIPS 2021).

    Between its two layers the tiles are laid row by row on a square, and convolved.
    A tile's score is the class token's last attention to it, which can be negative.
    """

    name = "transmil"
    needs = frozenset({"order"})

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.embed = TileLinear(features, WIDTH)
        self.class_token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.first, self.second = NystromLayer(), NystromLayer()
        self.position = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, k, groups=WIDTH) for k in (7, 5, 3))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, classes))

    def one_bag(self, features: Tensor) -> Output:
        tiles = self.embed(features).relu()
        count = tiles.shape[1]
        side = math.ceil(math.sqrt(count))
        tokens, _ = self.first(torch.cat([self.class_token, tiles, tiles[:, : side**2 - count]], 1))
        grid = self._convolve(tokens[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2))
        tokens = torch.cat([tokens[:, :1], grid.flatten(2).mT], 1)
        summary, attention = self.second(tokens, first_only=True)
        return Output(self.head(summary[:, 0]), attention[None, 1 : count + 1])

    def _convolve(self, grid: Tensor) -> Tensor:
        """The sum of three convolutions is one, with the sum of their kernels."""
        layers = [layer for layer in self.position if isinstance(layer, nn.Conv2d)]
        kernel = torch.stack(
            [functional.pad(x.weight, [(7 - x.kernel_size[0]) // 2] * 4) for x in layers]
        )
        bias = torch.stack([x.bias for x in layers if x.bias is not None])
        return grid + functional.conv2d(grid, kernel.sum(0), bias.sum(0), padding=3, groups=WIDTH)


class NystromLayer(nn.Module):
    """h + Attn(LN(h)), where Attn = F·pinv(A)·B·V + conv(V) over 256 landmarks."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = TileLinear(WIDTH, 3 * WIDTH, bias=False)
        self.smooth = nn.Conv2d(HEADS, HEADS, (TAPS, 1), groups=HEADS, bias=False)
        self.merge = nn.Sequential(TileLinear(WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, tokens: Tensor, first_only: bool = False) -> tuple[Tensor, Tensor]:
        """New tokens (1, N or 1, WIDTH), and the first token's attention (N,)."""
        q, k, v = (
            self.project(self.norm(tokens))[0].unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3)
        )
        q = q * q.shape[-1] ** -0.5
        padding = -tokens.shape[1] % LANDMARKS
        segment = (tokens.shape[1] + padding) // LANDMARKS

        # Zeros are padded in front. Landmarks that lie wholly in them are all alike, so one stands
        # for all, with their number as its weight: the same result, far faster on small bags.
        spare = max(0, padding // segment - 1)
        q_marks, k_marks = (
            functional.pad(x, (0, 0, padding - spare * segment, 0))
            .unflatten(1, (-1, segment))
            .mean(2)
            for x in (q, k)
        )
        weights = functional.pad(q.new_full((1,), spare + 1), (0, LANDMARKS - spare - 1), value=1)
        rows = 1 if first_only else q.shape[1]
        f = (q[:, :rows] @ k_marks.mT + weights.log()).softmax(-1)
        a = (q_marks @ k_marks.mT + weights.log()).softmax(-1)
        b = functional.pad(q_marks @ k.mT, (padding, 0)).softmax(-1)[..., padding:]

        inverse = _pseudo_inverse(a, weights)
        mixed = f @ (inverse @ (b @ v)) + self.smooth(pad_tokens(v, TAPS)[:, : rows + TAPS - 1])
        attention = (f[:, :1] @ inverse @ b).detach().mean(0)[0]
        return tokens[:, :rows] + self.merge(mixed.transpose(0, 1).flatten(1)[None]), attention


def _pseudo_inverse(a: Tensor, weights: Tensor) -> Tensor:
    """Six Newton steps. Column j of `a`, and of the result, is the sum of weights[j] equal ones."""
    transposed = (a / weights).mT * weights
    z = transposed / transposed.sum(-1).max()  # the rows of `a` sum to 1
    identity = torch.eye(a.shape[-1], device=a.device)
    for _ in range(6):
        az = a @ z
        z = 0.25 * z @ (13 * identity - az @ (15 * identity - az @ (7 * identity - az)))
    return z
