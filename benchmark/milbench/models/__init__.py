"""MIL models: one file each, on shared blocks."""

from milbench.models.base import Bag, BagByBag, Model, Output

__all__ = ["Bag", "BagByBag", "Model", "Output"]
