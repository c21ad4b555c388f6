"""Tests a GPU. One that Ray lists may be a Mac's, too old for this torch, or have an old driver."""

import warnings
from functools import cache
from typing import NamedTuple

from milbench.errors import describe

NO_CUDA = "torch finds no CUDA device"


class Gpu(NamedTuple):
    usable: bool
    remark: str
    """Its name, or why it cannot be used."""


@cache
def try_gpu() -> Gpu:
    import torch

    with warnings.catch_warnings(record=True) as caught:  # torch gives its reasons as warnings
        warnings.simplefilter("always")
        try:
            if not torch.cuda.is_available():
                return Gpu(False, describe(Warning(caught[0].message)) if caught else NO_CUDA)
            ones = torch.ones(2, 8, 8, 8, device="cuda")
            torch.nn.functional.conv2d(ones, ones)
            (ones[0, :, :, :1] @ ones[0, :, :1] @ ones[0]).sum().item()
            return Gpu(True, torch.cuda.get_device_name())
        except Exception as error:  # noqa: BLE001 - each library below torch fails in its own way
            return Gpu(False, describe(error))


def announcement(gpu: Gpu) -> str:
    return f"Using the GPU: {gpu.remark}." if gpu.usable else f"Using the CPU: {gpu.remark}."
