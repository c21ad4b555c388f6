"""What `mlflow.pyfunc.load_model` gives for an exported folder."""

from pathlib import Path
from typing import Any

import numpy as np

from milbench.cohort.files import slide_id
from milbench.pipeline.applying.prediction import Request, predict
from milbench.pipeline.terminal import Terminal
from milbench.selection import Selection


class ExportedModel:
    def __init__(self, store: str) -> None:
        self.folder = Path(store).parent

    def predict(self, model_input: Any) -> Any:
        """From a list, or a one-column frame, of paths. Returns a row for each, in their order."""
        paths = [Path(path) for path in np.asarray(model_input).ravel()]
        # To load any MLflow model is to trust it: its MLmodel file names the code to run.
        request = Request(trust_code=True)
        table = predict(self.folder, paths, Selection(), request, Terminal(True)).table
        rows = {name: row for row, name in enumerate(table[:, 0])}
        ids = [slide_id(path.absolute().as_posix()) for path in paths]
        if set(ids) == rows.keys():  # a folder of slides gives more rows than paths
            table = table[[rows[name] for name in ids]]
        return table.to_pandas()
