"""MIL models: one file each, on shared blocks."""

from milbench.models.base import Bag, Model, Output

__all__ = ["Bag", "Model", "Output"]
