"""Benchmarks of multiple-instance learning on whole-slide images."""

from milbench.api import check, demo, embed, report, run, search, ui
from milbench.api import list_ as list  # noqa: F401
from milbench.errors import Refusal

# `list` is left out, so that `from milbench import *` does not hide Python's own.
__all__ = ["Refusal", "check", "demo", "embed", "report", "run", "search", "ui"]
