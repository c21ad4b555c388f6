"""Lends a GPU worker the cores of nodes that have no GPU."""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

LARGEST_WINDOW = 64
SECONDS_FOR_AN_ITEM = 60


@dataclass(frozen=True)
class Helpers:
    nodes: list[str]
    cores: int
    """One GPU worker's share."""


class Spreader:
    """If the helpers are lost or busy, or the function kills their process, it runs here."""

    def __init__(self, helpers: Helpers) -> None:
        self.helpers = helpers

    def __call__[Job, Result](
        self, function: Callable[[Job], Result], items: Iterable[Job]
    ) -> Iterator[Result]:
        there = _CALL.options(
            label_selector={"ray.io/node-id": f"in({','.join(self.helpers.nodes)})"}
        )
        sent, unsent = ray.put(function), iter(items)
        width = min(2 * self.helpers.cores, LARGEST_WINDOW)
        window: deque[tuple[Job, Any]] = deque()
        try:
            while True:
                more = islice(unsent, width - len(window))
                window.extend((item, there.remote(sent, item)) for item in more)
                if not window:
                    return
                try:
                    result = ray.get(window[0][1], timeout=SECONDS_FOR_AN_ITEM)
                except RayTaskError as error:
                    raise error.cause from None
                except RayError:
                    traceback.print_exc()
                    break
                window.popleft()
                yield result
        finally:
            for _, unwanted in window:
                ray.cancel(unwanted)
        yield from map(function, chain((item for item, _ in window), unsent))


def _call[Job, Result](function: Callable[[Job], Result], item: Job) -> Result:
    return function(item)


_CALL: Any = ray.remote(max_retries=1, scheduling_strategy="SPREAD")(_call)
