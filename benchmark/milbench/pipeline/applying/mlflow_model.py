"""Models that the first release exported name this module as their loader, so it stays here."""

from milbench.pipeline.applying.exported_model import ExportedModel

_load_pyfunc = ExportedModel
