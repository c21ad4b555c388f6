"""Benchmarks of multiple-instance learning on whole-slide images."""

import os

from milbench.api import (
    check,
    demo,
    embed,
    export,
    export_splits,
    heatmap,
    init,
    predict,
    report,
    run,
    search,
    status,
    ui,
)
from milbench.api import list_ as list  # noqa: F401
from milbench.errors import Halt, Refusal

# Else torch sends some CUDA products through Triton, which needs a C compiler on every GPU node.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")

# `list` is left out, so that `from milbench import *` does not hide Python's own.
__all__ = [
    "Halt",
    "Refusal",
    "check",
    "demo",
    "embed",
    "export",
    "export_splits",
    "heatmap",
    "init",
    "predict",
    "report",
    "run",
    "search",
    "status",
    "ui",
]


def _load_pyfunc(store: str) -> object:
    """MLflow calls this for an exported model, which names no module that could move."""
    from milbench.pipeline.applying.exported_model import ExportedModel

    return ExportedModel(store)
