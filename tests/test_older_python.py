"""GPU images lag behind, so what the GPU tests and timings import has to suit Python 3.12."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LISTING = """
import sys, test_gpu, speed.gpu_study, speed.gpu_training
print(*(getattr(module, "__file__", None) for module in list(sys.modules.values())), sep="\\n")
"""


def test_it_has_no_newer_syntax_and_needs_no_ray():
    paths = f"import sys; sys.path += {[str(ROOT / 'tests'), str(ROOT / 'benchmark')]}"
    files = subprocess.check_output([sys.executable, "-c", paths + LISTING], text=True).splitlines()
    ours = [Path(file) for file in files if Path(file).is_relative_to(ROOT / "benchmark")]
    assert len(ours) > 100
    for path in ours:
        ast.parse(path.read_text(), path, feature_version=(3, 12))
    assert not [file for file in files if {"ray", "mlflow", "optuna"} & set(Path(file).parts)]
