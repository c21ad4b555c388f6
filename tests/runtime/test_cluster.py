"""Ray on one machine as users meet it: in private, and interrupted."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys

import polars as pl
import pytest

import milbench
from helpers import REPOSITORY, feature_cohort, slide_cohort, write_study
from milbench.pipeline.status import status
from milbench.pipeline.terminal import Terminal
from runtime.kills import Victim, kill_repeatedly, tracked

STATUS = "from milbench.pipeline.status import *"
# A model that tries to join its own Ray as another user of the machine would: without the token.
STRANGER = """
import os, subprocess, sys
from pathlib import Path
import ray
from milbench.models.mean import MeanPool

class Stranger(MeanPool):
    def __init__(self, features, classes):
        super().__init__(features, classes)
        if not ray.is_initialized():  # outside a worker, the next line would start a default Ray
            return
        address = ray.get_runtime_context().gcs_address
        check = [str(Path(sys.executable).with_name("ray")), "health-check", "--address", address]
        without = {k: v for k, v in os.environ.items() if k != "RAY_AUTH_TOKEN"}
        codes = [
            subprocess.run(check, env=env, capture_output=True).returncode
            for env in (os.environ, without | {"RAY_AUTH_MODE": "disabled"})
        ]
        Path(__file__).with_name("codes").write_text(" ".join(map(str, codes)))
"""
RUN_AND_SERVE = """
import sys, urllib.request
from pathlib import Path
import milbench
from milbench.runtime.tracking import sqlite_uri
from milbench.runtime.ui import mlflow_ui

out = Path(sys.argv[1]).with_name("out")
assert set(milbench.run(sys.argv[1])["status"]) == {"ok"}
with mlflow_ui(sqlite_uri(out / "mlflow.db"), 5000, out / "ui.log"):
    url = "http://127.0.0.1:5000/api/2.0/mlflow/experiments/search?max_results=9"
    assert b"study" in urllib.request.urlopen(url).read()
"""
# No route leads out, but the machine has an address, so that Ray could choose it.
SEALED = 'ip link set lo up && ip addr add 192.0.2.1/32 dev lo && exec "$@"'


def test_ray_and_mlflow_stay_on_loopback_and_ray_wants_its_token(tmp_path):
    sealed = ["unshare", "--net", "--map-root-user", "sh", "-c", SEALED, "sealed"]
    if not all(map(shutil.which, ["strace", "unshare"])) or subprocess.call([*sealed, "true"]):
        pytest.skip("this needs strace, iproute2 and the right to make a network namespace")
    (tmp_path / "stranger.py").write_text(STRANGER)
    keys = slide_cohort(tmp_path, count=4)
    study = write_study(
        tmp_path, **keys, models=["stranger:Stranger"], splits={"scheme": "holdout"}
    )
    (home := tmp_path / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "trace"]
    calls = ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-s", "0"]
    command = [*sealed, *trace, *calls, sys.executable, "-c", RUN_AND_SERVE, study]
    bare = {"PATH": os.environ["PATH"], "HOME": home, "PYTHONPATH": REPOSITORY / "benchmark"}
    subprocess.run(command, env=bare, check=True)

    text = (tmp_path / "trace").read_text()
    found = re.findall(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', text)
    assert len(found) > 20
    outside = {
        (host, port)
        for port, host in found
        if port == "53" or not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    }
    assert outside == set()
    with_token, without = (tmp_path / "codes").read_text().split()
    assert with_token == "0" != without
    assert not [path for path in home.iterdir() if "ray" in path.name]


def test_an_interrupted_study_leaves_no_process_and_no_lock(tmp_path, capsys):
    feature_cohort(tmp_path)
    study = write_study(tmp_path, models=["mean", {"name": "abmil", "epochs": 100_000}])
    victim = Victim(study)
    try:
        victim.wait_for(tmp_path, "out/store/runs/*/record.json", 2)
        assert status(tmp_path / "out", Terminal()).table["state"].item() == "running"
        with pytest.raises(milbench.Refusal, match="another milbench is at work"):
            milbench.run(study)
        assert {"raylet", "gcs_server"} <= {process.name() for process in victim.processes()}
    finally:
        assert victim.stop(signal.SIGINT)
    row = status(tmp_path / "out", Terminal()).table.row(0, named=True)
    expected = {"state": "interrupted", "stage": "Training", "runs_done": 2, "runs_waiting": 2}
    assert expected.items() <= row.items()
    milbench.run(write_study(tmp_path))
    assert "already trained" in capsys.readouterr().out

    heavy = {"torch", "ray", "mlflow"}
    assert not heavy & imported(f"{STATUS}; status(Path({str(tmp_path / 'out')!r}), Terminal())")
    assert "mlflow" not in imported(f"import milbench; milbench.run({str(study)!r})")


def imported(code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).splitlines()[-1].split())


@pytest.mark.slow
def test_kills_lose_nothing_and_repeat_nothing(tmp_path):
    """`make test-cluster` has the long form."""
    feature_cohort(tmp_path)
    study, out = write_study(tmp_path, models=["max"], training={"seeds": 6}), tmp_path / "out"
    moments = [("store/runs/*/record.json", 3, 0), ("store/published", 1, 1)]
    assert kill_repeatedly(study, out, moments, seed=0) == 2
    assert pl.read_parquet(out / "results.parquet")["status"].to_list() == ["ok"] * 12
    names = [name for name, *_ in tracked(out)]
    assert len(names) == len(set(names)) == 12 + 2  # with their parent and the report
