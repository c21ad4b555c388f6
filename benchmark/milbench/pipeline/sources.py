"""Loads finished results: from output folders or MLflow experiments, one or several."""

from collections.abc import Sequence
from pathlib import Path

from milbench.analysis.combine import combine
from milbench.analysis.results import Results
from milbench.errors import Refusal
from milbench.pipeline.manifest import read_manifest
from milbench.pipeline.results import gather_results
from milbench.storage import OutputFolder


def load_results(sources: Sequence[str | Path], mlflow: str | None = None) -> Results:
    """`sources` are output folders or, with a tracking URI, the names of experiments."""
    if not sources:
        raise Refusal("name an output folder, or an experiment and its tracking URI.")
    if mlflow is None:
        outputs = [OutputFolder(Path(source).resolve()) for source in sources]
        return combine([gather_results(output, read_manifest(output)) for output in outputs])
    from milbench.pipeline.tracking import read_experiment

    return combine([each for source in sources for each in read_experiment(mlflow, str(source))])
