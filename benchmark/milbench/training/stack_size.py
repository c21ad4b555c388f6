"""Decides whether runs are stacked, and how many at a time.

On a CPU this depends on the study alone, never on the number of workers, so that neither do
the last digits of a result.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median

from milbench.models import Model
from milbench.training.settings import Training

CALL_COST = {"cpu": 4e6, "cuda": 5e9}
"""The overhead of one eager step, in the tiles × weights that could be computed in that time."""
MOST_MEMBERS = {"cpu": 25, "cuda": 64}
FEWEST_CPU_MEMBERS = 6
FEWEST_REPLAYED_TILES = 1500
# Past this, a member's weights and moments no longer stay in the cache, as they do when alone.
MOST_CPU_WEIGHTS = 60_000
# A generous bound on the float32 values that a step holds for each tile, beyond its features.
ACTIVATIONS_PER_TILE = 4096


def tile_cost(weights: int, width: int) -> int:
    """What a tile costs in a stack, where its features are also copied into the padded batch."""
    return weights + 40 * width


def is_replayed(model: Model, tiles: Sequence[int], settings: Training, device: str) -> bool:
    """Whether each run goes on its own, in bfloat16. Long bags fill a GPU without a stack."""
    own = vars(type(model)).get("replayable", False) and settings.precision == "auto"
    single = settings.batch_size == settings.members == 1
    return own and single and device == "cuda" and fmean(tiles) >= FEWEST_REPLAYED_TILES


def stack_size(
    model: Model, tiles: Sequence[int], width: int, device: str, memory: float = math.inf
) -> int:
    """How many runs to stack, given the tiles of a step's bags; 0 where eager steps are faster."""
    if not model.stackable:
        return 0
    weights = sum(weight.numel() for weight in model.parameters())
    if device == "cpu":
        small = (
            weights <= MOST_CPU_WEIGHTS
            and median(tiles) * tile_cost(weights, width) <= CALL_COST[device]
        )
        return MOST_MEMBERS[device] if small else 0
    # Bags are padded to a power of two, and copied a few times on their way into a graph.
    member_bytes = 4 * (2 * max(tiles) * (4 * width + ACTIVATIONS_PER_TILE) + 6 * weights)
    return int(min(MOST_MEMBERS[device], memory / member_bytes))


def stacks[T](runs: Sequence[T], size: int, device: str) -> list[Sequence[T]]:
    """Runs in groups of near-equal size."""
    if not size or (device == "cpu" and len(runs) < FEWEST_CPU_MEMBERS):
        return [[run] for run in runs]
    groups = math.ceil(len(runs) / size)
    return [runs[i * len(runs) // groups : (i + 1) * len(runs) // groups] for i in range(groups)]
