"""What drawn tumour regions give to training: a choice of tiles, and bags without tumour."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.errors import Refusal
from milbench.models.logistic import fit_logistic, some_rows
from milbench.training.data import Part, Slide

LEAST_TUMOUR, MOST_TUMOUR_IN_OTHER = 0.5, 0.05


class Selector(nn.Module):
    """Keeps a bag's `top` likeliest tumour tiles, of those above a probability; at least one."""

    top: Tensor
    above: Tensor

    def __init__(self, width: int, top: int | None = None, above: float | None = None) -> None:
        super().__init__()
        self.classify = nn.Linear(width, 2).requires_grad_(False)
        self.register_buffer("top", torch.tensor(top or 2**62))
        self.register_buffer("above", torch.tensor(above or 0.0))

    def fit(self, slides: Sequence[Slide]) -> None:
        drawn = [(slide, slide.tumour) for slide in slides if slide.tumour is not None]
        tiles, targets = [], []
        for slide, shares in drawn:
            for label, own in enumerate((shares <= MOST_TUMOUR_IN_OTHER, shares >= LEAST_TUMOUR)):
                if len(rows := own.nonzero()[:, 0]):
                    rows = rows[some_rows(len(rows), 2 * len(drawn))]
                    tiles.append(slide.features[rows].float().cpu())
                    targets.append(torch.eye(2)[label].expand(len(rows), -1))
        if not tiles or not torch.cat(targets).any(0).all():
            raise Refusal("its training slides must have tiles inside and outside drawn regions.")
        fit_logistic(self.classify, torch.cat(tiles), torch.cat(targets))

    def forward(self, features: Tensor) -> Tensor:
        """The rows to keep, in order."""
        logits = self.classify(features.to(self.top.device).float())
        lead = logits[:, 1] - logits[:, 0]
        count = torch.minimum((lead.sigmoid() >= self.above).sum(), self.top).clamp_min(1)
        return lead.topk(int(count)).indices.sort().values

    def thin(self, slides: Sequence[Slide]) -> list[Slide]:
        return [slide.keeping(self(slide.bag()[0])) for slide in slides]


def bags_without_tumour(part: Part, rng: np.random.Generator) -> list[Slide]:
    """One from each drawn slide, up to a class's mean size. Their sizes are those of real bags."""
    sizes, bags = [slide.tiles for slide in part.slides], list[Slide]()
    for slide in (part.slides[index] for index in rng.permutation(len(sizes)).tolist()):
        if slide.tumour is not None and len(bags) < len(sizes) / part.targets.shape[1]:
            clear = np.flatnonzero(slide.tumour.numpy() <= MOST_TUMOUR_IN_OTHER)
            if len(clear):
                rows = np.sort(np.resize(rng.permutation(clear), rng.choice(sizes)))
                bags.append(slide.keeping(torch.from_numpy(rows)))
    return bags


def with_other(part: Part, others: Sequence[Slide]) -> Part:
    """The part with one more class, of these bags."""
    known = functional.pad(part.targets, (0, 1))
    other = torch.eye(known.shape[1]).to(known)[-1].expand(len(others), -1)
    return replace(part, slides=[*part.slides, *others], targets=torch.cat([known, other]))
