"""Scheduling on a cluster whose nodes differ, come and go. Its GPUs exist only in name."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import milbench
from helpers import REPOSITORY
from milbench.errors import Halt, Refusal
from milbench.resources import Resources
from milbench.runtime.cluster import Cluster
from milbench.runtime.privacy import private_ray_environment
from milbench.runtime.work import Failure
from runtime import dummies

HERE = Path(__file__).parent
KINDS = ["tasks", "actors", "trials"]
SPOT_GPUS = {
    "max_workers": 2,
    "head_node_type": "head",
    "available_node_types": {"head": {}, "gpu": {"resources": {"CPU": 1, "GPU": 1}}},
}


class Rig:
    def __init__(self, home):
        self.home = home
        self.process = subprocess.Popen(
            [sys.executable, "-P", HERE / "rig.py"], stdin=-1, stdout=-1, text=True
        )

    def order(self, name, options):
        print(json.dumps([name, options]), file=self.process.stdin, flush=True)
        self.address = next(line for line in self.process.stdout if "ready" in line).split()[1]

    @contextmanager
    def node(self, **options):
        self.order(name := os.urandom(4).hex(), options)
        try:
            yield
        finally:
            self.order(name, None)

    def join(self, folder, inputs=(), tell=print, announce=print, **resources):
        settings = Resources(**resources), None, inputs, tell, announce
        return Cluster(self.address, None, folder / "log", *settings)


@pytest.fixture(scope="module")
def rig():
    """A head of two cores."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        path = os.pathsep.join(map(str, [HERE.parent, REPOSITORY / "benchmark"]))
        own = {"RAY_TMPDIR": home, "PYTHONPATH": path}
        for name, value in (private_ray_environment(Path(home)) | own).items():
            patch.setenv(name, value)
        rig = Rig(Path(home))
        try:
            rig.order("head", {"num_cpus": 2})
            yield rig
        finally:
            rig.process.communicate()


def results(cluster, kind, jobs, *sizing):
    return [result for _, result in sorted(cluster.map(kind, dummies.Obedient, jobs, *sizing))]


def test_a_job_that_raises_or_crashes_fails_alone(rig, tmp_path):
    with rig.join(tmp_path) as cluster:
        for kind in KINDS:
            jobs = [(dummies.crash, tmp_path / kind), *((dummies.invert, n) for n in range(16))]
            crashed, raised, *others = results(cluster, kind, jobs)
            assert "died 3 times" in crashed.reason
            assert (tmp_path / kind).read_text() == "xxx"
            assert raised == Failure("ZeroDivisionError: division by zero")
            assert others == [1 / n for n in range(1, 16)]
        with pytest.raises(Halt, match=r"the disk is full.*Free some space"):
            results(cluster, "tasks", [(dummies.fill_disk,)])
    assert not list(tmp_path.glob(".*"))


def test_nodes_that_join_get_work_within_the_stage(rig, tmp_path):
    with rig.join(tmp_path) as cluster:
        for kind in KINDS:
            (folder := tmp_path / kind).mkdir()
            answers = cluster.map(kind, dummies.Obedient, [(dummies.meet, folder, 2)] * 150)
            first = next(answers)
            with rig.node(num_cpus=1):
                indices, nodes = zip(first, *answers, strict=True)
            assert sorted(indices) == list(range(150))
            assert len(set(nodes)) == 2, kind


def test_gpu_nodes_are_awaited_and_borrow_the_cores_of_others(rig, tmp_path, request):
    launcher = rig.home / "ray_bootstrap_config.yaml"
    request.addfinalizer(lambda: launcher.write_text("{}"))
    launcher.write_text(json.dumps(SPOT_GPUS))

    def scale_up(notice):
        assert "No node that is up" in notice
        if not told:
            rig.order("spot", {"num_cpus": 1, "num_gpus": 1})
        told.append(notice)

    told = []
    with rig.join(tmp_path, tell=scale_up, wait_for_nodes=60) as cluster:
        assert cluster.device() == "cuda"
        read = dummies.read_elsewhere
        jobs = [
            (dummies.where,),
            (read, range(30)),
            (read, [1, "damaged"]),
            (read, [1, "fatal", 2]),
        ]
        seat, (home, items), damaged, (_, rescued) = results(cluster, "actors", jobs, 1, 16)
        assert seat[1:] == ("cuda", 1, True)
        assert [item for item, _ in items] == list(range(30))
        assert home not in {node for _, node in items}
        assert damaged == Failure("KeyError: 'damaged'")
        assert rescued[1:] == [("fatal", home), (2, home)]
    rig.order("spot", None)
    with rig.join(tmp_path, wait_for_nodes=0) as cluster, pytest.raises(Halt, match="no node for"):
        results(cluster, "trials", [(dummies.where,)], 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this needs no GPU to be there")
def test_a_gpu_that_only_ray_sees_is_not_chosen(rig, tmp_path):
    said = []
    with rig.node(num_cpus=1, num_gpus=1), rig.join(tmp_path, announce=said.append) as cluster:
        (seat,) = results(cluster, "actors", [(dummies.where,)], 1)
    assert seat[1] == "cpu"
    assert [line.partition(":")[0] for line in said] == ["Using the CPU"]


def test_what_no_node_can_give_is_refused(rig, tmp_path):
    with rig.join(tmp_path, device="cuda") as cluster, pytest.raises(Refusal, match="has a GPU"):
        cluster.device()


def test_an_unfit_node_gets_no_work(rig, tmp_path):
    other = shutil.copytree(Path(milbench.__file__).parent, tmp_path / "other" / "milbench")
    (other / "more.py").touch()
    environment = {"PYTHONPATH": os.pathsep.join(map(str, [HERE.parent, other.parent]))}
    (folder := tmp_path / "seen").mkdir()
    with rig.join(tmp_path) as cluster:
        answers = cluster.map("tasks", dummies.Obedient, [(dummies.meet, folder, 2)] * 150)
        next(answers)
        with rig.node(num_cpus=1, environment=environment):
            with pytest.raises(Halt, match=r"joined is unfit.* it has milbench .*source"):
                list(answers)
            cluster.close()
            with pytest.raises(Refusal, match=r"^node \S+ at 127.0.0.1: it has milbench"):
                cluster.device()
    assert len(list(folder.iterdir())) == 1
    assert not list(tmp_path.glob(".*"))
