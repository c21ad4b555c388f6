"""Whether generated maps are of their class, new, varied, and as smooth as real ones."""

import torch
from torch import Tensor
from torch.nn import functional

from milbench.augment.draws import Draws
from milbench.augment.gan import MapMaker

SAMPLES_PER_CLASS = 48


def check_gan(maker: MapMaker, real: Tensor, targets: Tensor) -> dict[str, float]:
    """All but `class_fidelity` are ratios of generated to real maps, for which 1 is ideal."""
    draws, labels, classes = Draws(0, real.device.type), targets.argmax(1), range(targets.shape[1])
    fake = torch.cat([maker.maps(label, SAMPLES_PER_CLASS, draws) for label in classes])
    intended = torch.arange(len(classes), device=real.device).repeat_interleave(SAMPLES_PER_CLASS)
    std, mean = torch.std_mean(real, (0, 2, 3), keepdim=True)
    real, fake = ((maps - mean) / std.clamp_min(1e-6) for maps in (real, fake))
    flat_real, flat_fake = real.flatten(1), fake.flatten(1)
    nearest_other = torch.cdist(flat_real, flat_real).fill_diagonal_(torch.inf).amin(1)
    checks = {
        "class_fidelity": (_classify(real, targets, fake) == intended).float().mean(),
        "nearest_real": torch.cdist(flat_fake, flat_real).amin(1).median() / nearest_other.median(),
        "spread": _spread(fake, intended) / _spread(real, labels),
        "neighbour_correlation": _neighbour_correlation(fake) / _neighbour_correlation(real),
    }
    return {name: value.item() for name, value in checks.items() if value.isfinite()}


def _classify(real: Tensor, targets: Tensor, fake: Tensor) -> Tensor:
    """By class-balanced ridge regression on each map's mean, fitted on the real maps alone."""
    known, unknown = (
        functional.pad(x.mean((2, 3)), (0, 1), value=1).double() for x in (real, fake)
    )
    weighted = known.T * (targets / targets.mean(0)).sum(1)
    ridge = len(known) * torch.eye(known.shape[1], device=real.device)
    return (
        unknown @ torch.linalg.solve(weighted @ known + ridge, weighted @ targets.double())
    ).argmax(1)


def _spread(maps: Tensor, labels: Tensor) -> Tensor:
    """How much maps of one class differ, by quarters: noise in cells would hide a collapse."""
    quarters = functional.adaptive_avg_pool2d(maps, 2)
    groups = [quarters[labels == label] for label in labels.unique()]
    return torch.stack([group.var(0, correction=0).mean() for group in groups]).mean().sqrt()


def _neighbour_correlation(maps: Tensor) -> Tensor:
    """Between touching cells, about each map's own mean."""
    centred = maps - maps.mean((2, 3), keepdim=True)
    across = (centred[..., 1:] * centred[..., :-1]).mean()
    down = (centred[:, :, 1:] * centred[:, :, :-1]).mean()
    return (across + down) / 2 / centred.square().mean()
