"""Copies bags to the GPU before their steps, for a cohort that does not fit on it."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

import torch
from torch import Tensor

BAGS_AHEAD = 8


class ReadAhead:
    def __init__(self, bags: Sequence[tuple[int, Tensor]]) -> None:
        """Numbered bags, in the order in which they will be taken."""
        threads, stream = _workers()
        self._orders = ((n, threads.submit(_copied, bag, stream)) for n, bag in bags)
        self._ahead = deque(islice(self._orders, BAGS_AHEAD))

    def take(self, number: int) -> Tensor | None:
        """None unless it is that bag's turn."""
        if not self._ahead or self._ahead[0][0] != number:
            return None
        bag, arrival = self._ahead.popleft()[1].result()
        self._ahead.extend(islice(self._orders, 1))
        torch.cuda.current_stream().wait_event(arrival)
        bag.record_stream(torch.cuda.current_stream())
        return bag


@cache
def _workers() -> tuple[ThreadPoolExecutor, torch.cuda.Stream]:
    # Other streams come from the pool of normal priority, and one may be recording a graph.
    return ThreadPoolExecutor(BAGS_AHEAD), torch.cuda.Stream(priority=-1)


def _copied(bag: Tensor, stream: torch.cuda.Stream) -> tuple[Tensor, torch.cuda.Event]:
    pinned = torch.empty_like(bag, pin_memory=True)
    pinned.numpy()[:] = bag.numpy()
    with torch.cuda.stream(stream):
        return pinned.to("cuda", non_blocking=True), stream.record_event()
