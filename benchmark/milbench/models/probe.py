from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from milbench.models.base import Output
from milbench.models.mean import MeanPool

PENALTIES = torch.logspace(1, -4, 11).tolist()
"""On the mean loss, for features whose variance between bags is 1 on average."""
RISES_TO_STOP = 2


class Means(NamedTuple):
    """The mean tiles of bags."""

    features: Tensor
    """(bags, D)"""
    targets: Tensor
    """(bags, C)"""
    weights: Tensor
    """(bags,), how much each counts."""


class Probe(MeanPool):
    """Logistic regression on the mean tile, solved to convergence: the baseline to beat.

    Its L2 penalty is the one with the lowest loss in a cross-validation over the training patients.
    It takes no steps, so epochs and learning rates do not apply. A tile's score is as for `mean`.
    """

    name = "probe"
    stackable = False

    @torch.no_grad()
    def solve(self, means: Means, fitted: Tensor, held_out: Tensor) -> None:
        """`held_out` (K, bags) marks the bags that test each fold, and `fitted` (K + 1, bags) those
        that train it. The last row of `fitted` is for the model itself."""
        centre = means.features.mean(0)
        _, spreads, axes = torch.linalg.svd(means.features - centre, full_matrices=False)
        unit = (spreads.square().sum() / means.features.numel()).sqrt().clamp_min(1e-12)
        means = means._replace(features=(means.features - centre) @ axes.T / unit)
        penalty = PENALTIES[len(PENALTIES) // 2]
        if len(held_out):
            penalty = self._best_penalty(means, fitted[:-1], held_out)
        solution = self._solver(means, means.weights * fitted[-1:])(penalty)[0]
        weight = solution[:-1].T @ axes / unit
        self.head.weight.copy_(weight)
        self.head.bias.copy_(solution[-1] - weight @ centre)

    def _best_penalty(self, means: Means, fitted: Tensor, held_out: Tensor) -> float:
        solve, losses = self._solver(means, means.weights * fitted), list[float]()
        for penalty in PENALTIES:
            found = self._losses(means, solve(penalty)) * means.weights * held_out
            losses.append(found.sum().item())
            if len(losses) - losses.index(min(losses)) > RISES_TO_STOP:
                break
        return PENALTIES[losses.index(min(losses))]

    def _solver(self, means: Means, shares: Tensor) -> Callable[[float], Tensor]:
        """Solves a problem for each row of `shares`, and starts from its last solutions.

        These are (problems, D + 1, C), with the bias last.
        """
        shares = shares / shares.sum(1, keepdim=True)
        variances = functional.pad(means.features.square().mean(0), (0, 1), value=1)[:, None]
        solutions = variances.new_zeros(len(shares), len(variances), means.targets.shape[1])

        def solve(penalty: float) -> Tensor:
            # The axes are principal ones, so this scale evens out the curvature.
            scale = (variances / 8 + penalty).rsqrt()
            free = (solutions / scale).requires_grad_()
            optimizer = torch.optim.LBFGS(
                [free],
                max_iter=500,
                history_size=10,
                tolerance_grad=1e-5,
                line_search_fn="strong_wolfe",
            )

            def cost() -> Tensor:
                optimizer.zero_grad()
                tried = free * scale
                loss = (self._losses(means, tried) * shares).sum()
                loss = loss + penalty / 2 * tried[:, :-1].square().sum()
                loss.backward()
                return loss

            optimizer.step(cost)
            return solutions.copy_(free * scale)

        return solve

    def _losses(self, means: Means, solutions: Tensor) -> Tensor:
        """(problems, bags)"""
        logits = (solutions[:, :-1].mT @ means.features.T).mT + solutions[:, -1:]
        return self.loss(Output(logits, logits), means.targets)
