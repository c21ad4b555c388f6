"""CUDA graphs, which launch all the kernels of a step at the cost of one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Recorder:
    """Records graphs that share their memory, so an output holds only until the next replay."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # graphs share memory only if recorded on one stream

    def record[T](self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Calling the function once more must do no harm. It uses up no random numbers."""
        graph, draws = torch.cuda.CUDAGraph(), torch.cuda.get_rng_state()
        self._stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would also empty the allocator's cache, at the cost of many steps.
        with torch.cuda.stream(self._stream):
            function()  # libraries choose their kernels and take memory on the first call
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        torch.cuda.set_rng_state(draws)
        return graph, output


class _Recording(NamedTuple):
    inputs: list[Tensor | None]
    graph: torch.cuda.CUDAGraph
    output: Tensor


class Graphs:
    """Calls one function through a graph per input shape.

    The function is not kept, so that its owner's memory is freed as soon as the owner is.
    """

    def __init__(self) -> None:
        self._recordings: dict[tuple[torch.Size | None, ...], _Recording] = {}
        self._recorder = Recorder()

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        shapes = tuple(None if x is None else x.shape for x in inputs)
        if shapes not in self._recordings:
            own = [x if x is None else x.clone() for x in inputs]
            self._recordings[shapes] = _Recording(
                own, *self._recorder.record(lambda: function(*own))
            )
        recording = self._recordings[shapes]
        for recorded, given in zip(recording.inputs, inputs, strict=True):
            if recorded is not None and given is not None:
                recorded.copy_(given)
        recording.graph.replay()
        return recording.output.clone()
