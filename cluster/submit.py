"""Runs a study on the Ray cluster that this script is started on.

    ray submit CLUSTER.yaml cluster/submit.py -- /shared/studies/study.yaml [--workers N]

`ray submit` copies only this file. milbench must be installed on every node, and the study, its
inputs and its output must lie on storage that all nodes mount at the same path.
"""

import sys
from pathlib import Path

from milbench.cli import REFUSED, app

if __name__ == "__main__":
    arguments = sys.argv[1:]
    if not arguments or not Path(arguments[0]).is_absolute():
        print("Give the study's absolute path, on storage that all nodes share.", file=sys.stderr)
        sys.exit(REFUSED)
    app(["run", "--address", "auto", *arguments], prog_name="milbench")
