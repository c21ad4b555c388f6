"""The `resources` section of a study. A change here computes nothing again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from milbench.options import Option

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Resources:
    device: Annotated[
        Device,
        Option("where to embed and train; auto takes GPUs that pass a test, or can be started"),
    ] = "auto"
    trials_per_gpu: Annotated[int, Option("training trials that share a card", ge=1, le=64)] = 2
    embedders_per_gpu: Annotated[
        int,
        Option("processes that share a card and its readers, each with an encoder", ge=1, le=16),
    ] = 1
    readers_per_gpu: Annotated[int, Option("most cores that read tiles for a card", ge=1)] = 16
    staging: Annotated[
        Path | None, Option("a folder on each node's own disk, to copy a slide to before embedding")
    ] = None
    memory_per_worker: Annotated[
        float | None,
        Option("GiB that a job needs, so that a node takes no more at once than fit", gt=0, le=1e6),
    ] = None
    wait_for_nodes: Annotated[
        float, Option("seconds to wait while a cluster has no node for the work", ge=0)
    ] = 900
