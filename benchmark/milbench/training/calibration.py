"""Makes a model as sure as held-out patients show that it may be."""

from typing import Self

import torch
from torch import Tensor, nn

SHARPNESSES = torch.logspace(-1.5, 1, 51)
TINY = 1e-30


class Calibration(nn.Module):
    """Temperature scaling about the classes' prior, which is the answer at a sharpness of 0."""

    prior: Tensor
    sharpness: Tensor
    sigmoid_head: Tensor

    def __init__(self, prior: Tensor, sharpness: Tensor, sigmoid_head: Tensor) -> None:
        super().__init__()
        self.register_buffer("prior", prior)
        self.register_buffer("sharpness", sharpness)
        self.register_buffer("sigmoid_head", sigmoid_head)

    @classmethod
    def fit(
        cls, scores: Tensor, targets: Tensor, weights: Tensor, prior: Tensor, sigmoid_head: bool
    ) -> tuple[Self, float]:
        """From (slides, members, C) scores. Also returns their loss once they are calibrated."""
        head = torch.tensor(sigmoid_head)
        tried = cls(prior, SHARPNESSES[:, None, None, None], head)(scores)
        losses = log_loss(tried, targets[:, None], sigmoid_head).mean(2) @ weights / weights.sum()
        return cls(prior, SHARPNESSES[losses.argmin()].clone(), head), losses.min().item()

    def forward(self, scores: Tensor) -> Tensor:
        if self.sigmoid_head:
            odds = scores.double().clamp(TINY, 1 - 1e-8).logit().float()
            return self.prior.logit().lerp(odds, self.sharpness).sigmoid()
        return self.prior.log().lerp(scores.clamp_min(TINY).log(), self.sharpness).softmax(-1)


def softened(targets: Tensor, patients: int) -> Tensor:
    """As in Platt's scaling, n patients of a class earn a trust of (n + 1) / (n + 2), not of 1."""
    doubt = 1 / (patients * targets @ targets.mean(0) + 2)[:, None]
    return targets * (1 - doubt) + (1 - targets) * doubt / (targets.shape[1] - 1)


def log_loss(scores: Tensor, targets: Tensor, sigmoid_head: bool) -> Tensor:
    """Of predicted probabilities along the last axis, whatever a model adds to it in training."""
    present = targets * scores.clamp_min(TINY).log()
    if sigmoid_head:
        return -(present + (1 - targets) * (1 - scores).clamp_min(1e-8).log()).mean(-1)
    return -present.sum(-1)
