"""The `training` section of a study."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from milbench.errors import Refusal
from milbench.options import Option

DEFAULT_BETAS = (0.9, 0.999)
FIXED_EPOCHS, FIXED_LR = 20, 2e-4


@dataclass(frozen=True, kw_only=True)
class Training:
    epochs: Annotated[
        int | None,
        Option("by default milbench decides; 20 with `validation` or cosine", ge=1, le=100_000),
    ] = None
    lr: Annotated[
        float | None,
        Option("learning rate; 2e-4, or the model's own where milbench decides the epochs", gt=0),
    ] = None
    batch_size: Annotated[int, Option("bags per step", ge=1)] = 1
    seeds: Annotated[int, Option("runs per split", ge=1, le=10_000)] = 1
    optimizer: Annotated[
        Literal["adam", "adamw", "sgd"], Option("sgd has Nesterov momentum 0.9")
    ] = "adam"
    betas: Annotated[tuple[float, float], Option("Adam's decay rates")] = DEFAULT_BETAS
    weight_decay: Annotated[float, Option("L2 penalty; decoupled in adamw", ge=0)] = 0.0
    schedule: Annotated[
        Literal["constant", "cosine"], Option("cosine falls to min_lr, epoch by epoch")
    ] = "constant"
    min_lr: Annotated[float, Option("where the cosine schedule ends", ge=0)] = 0.0
    restart_every: Annotated[int | None, Option("epochs after which cosine starts anew", ge=2)] = (
        None
    )
    patience: Annotated[
        int | None, Option("stop after this many epochs without a lower validation loss", ge=1)
    ] = None
    max_tiles: Annotated[
        int | None, Option("tiles per training bag, drawn anew each time; tests use all", ge=1)
    ] = None
    standardize: Annotated[bool, Option("scale features by the training part's statistics")] = True
    precision: Annotated[
        Literal["auto", "float32"],
        Option("auto trains abmil and CLAM in bfloat16, on a GPU and on long bags"),
    ] = "auto"
    members: Annotated[
        int, Option("an ensemble of models that differ only in their first weights", ge=1, le=1000)
    ] = 1
    balanced_sampling: Annotated[bool, Option("draw bags so that classes are equally likely")] = (
        False
    )
    class_weights: Annotated[bool, Option("weigh a class's loss by n / (C · n_c)")] = False
    head: Annotated[
        Literal["softmax", "sigmoid"], Option("sigmoid scores each class on its own")
    ] = "softmax"
    other_from: Annotated[
        Literal["non_tumour", "external"] | None,
        Option("train a class Other on tiles outside the regions, or on an `other_for` dataset"),
    ] = None
    select_top: Annotated[
        int | None,
        Option("keep this many tiles, by a tumour classifier fitted on the regions", ge=1),
    ] = None
    select_above: Annotated[
        float | None, Option("keep the tiles to which it gives this probability", gt=0, lt=1)
    ] = None

    def __post_init__(self) -> None:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise Refusal("betas must be at least 0 and below 1.")
        if self.optimizer == "sgd" and self.betas != DEFAULT_BETAS:
            raise Refusal("betas have no effect on sgd. Remove them, or choose adam or adamw.")
        if self.min_lr and (self.schedule != "cosine" or self.min_lr > (self.lr or FIXED_LR)):
            raise Refusal("min_lr needs `schedule: cosine`, and must not exceed lr.")
        if self.restart_every and self.schedule != "cosine":
            raise Refusal("restart_every needs `schedule: cosine`.")

    @property
    def is_automatic(self) -> bool:
        """Whether they leave it to milbench how long to train."""
        return self.epochs is None and self.schedule == "constant"

    def fixed(self) -> Self:
        """For a run of stated length."""
        return replace(self, epochs=self.epochs or FIXED_EPOCHS, lr=self.lr or FIXED_LR)

    @property
    def balances(self) -> bool:
        return self.class_weights or self.balanced_sampling

    @property
    def selects_tiles(self) -> bool:
        return bool(self.select_top or self.select_above)

    @property
    def needs_regions(self) -> bool:
        return self.selects_tiles or self.other_from == "non_tumour"

    def learning_rate(self, epoch: int) -> float:
        """The rate in an epoch, counted from 0."""
        lr = self.lr or FIXED_LR
        if self.schedule == "constant":
            return lr
        period = self.restart_every or self.epochs or FIXED_EPOCHS
        remaining = (1 + math.cos(math.pi * (epoch % period) / period)) / 2
        return self.min_lr + (lr - self.min_lr) * remaining

    def tiles_per_step(self, tiles: int) -> int:
        """How many tiles a step sees, if its bags have this many."""
        return self.batch_size * min(tiles, self.max_tiles or tiles, self.select_top or tiles)
