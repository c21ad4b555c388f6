"""The cluster's nodes as they come and go. None gets work before it has passed its check."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML

from milbench.errors import Halt, Refusal
from milbench.runtime import probe, sizing
from milbench.runtime.cuda import Gpu, announcement, try_gpu
from milbench.runtime.sizing import Shape, Sizing
from milbench.runtime.spreading import Helpers
from milbench.runtime.work import Notice, Request, Setup

SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_TO_ANSWER = 180
SECONDS_FOR_STRAGGLERS = 90
SECONDS_FOR_GPUS = 90
HEAD = "node:__internal_head__"

ray.cloudpickle.register_pickle_by_value(probe)
_PROBLEMS: Any = ray.remote(num_cpus=0, max_retries=0)(probe.problems)
_LAUNCHER: Any = ray.remote(num_cpus=0, resources={HEAD: 0.001})(probe.launcher_file)
# In a process that then ends, and so leaves nothing on the card.
_TRY_GPU: Any = ray.remote(num_cpus=0, num_gpus=0.01, max_calls=1, max_retries=0)(lambda: try_gpu())


class Fleet:
    """Raises Refusal if the cluster is unfit from the start, and Halt if it becomes so."""

    def __init__(self, setup: Setup, tell: Callable[[Notice], None]) -> None:
        self._setup, self._tell = setup, tell
        self._memory = sizing.memory_of(setup.resources)
        self._version = probe.installed() if setup.address else None
        self.admitted: dict[str, Shape] = {}
        """The live nodes that have passed, by id."""
        self._asked: dict[str, tuple[Any, float]] = {}
        self._faults: dict[str, list[str]] = {}
        self._looked = 0.0
        self._stranded_since: float | None = None
        launcher = (setup.address and YAML(typ="safe").load(ray.get(_LAUNCHER.remote()))) or {}
        self._launchable = list(sizing.launchable(launcher))
        self._await_workers(sizing.promised(launcher))
        while self._look():
            time.sleep(0.05)
        if problems := self._problems() or [*filter(None, [self._unmet()])]:
            raise Refusal(*problems)
        self.device = sizing.choose_device(setup.resources, self._shapes())
        self.announcement = ""
        if setup.resources.device == "auto":
            gpu = self._try_gpus()
            self.device, self.announcement = "cuda" if gpu.usable else "cpu", announcement(gpu)

    def settle(self) -> None:
        """Wait until every live node has passed."""
        while self._look() and not self._faults:
            time.sleep(0.05)
        self._halt_on_faults()

    def sizing(self, request: Request) -> Sizing:
        """For the nodes that are up or may be started. Call it often: it keeps watch."""
        if time.monotonic() - self._looked > SECONDS_BETWEEN_LOOKS:
            self._look()
            self._halt_on_faults()
            self._mind_the_wait(request)
        return sizing.size_workers(request, self._shapes(), self.device, self._memory)

    def helpers(self, request: Request) -> Helpers | None:
        """The nodes without a GPU, if they have more cores for each GPU worker than it has."""
        up = self._sizing_of_live(request)
        if not (up.gpus and up.workers):
            return None
        plain = {node: shape.cores for node, shape in self.admitted.items() if not shape.gpus}
        offered = sum(plain.values()) // min(up.workers, len(request.jobs))
        return Helpers(sorted(plain), offered) if offered > up.cores else None

    def _try_gpus(self) -> Gpu:
        """Those that are busy, or yet to be started, are taken at Ray's word."""
        if self.device == "cpu":
            return Gpu(False, "Ray finds no GPU")
        tests = {
            _TRY_GPU.options(scheduling_strategy=_on(node)).remote(): node
            for node, shape in self.admitted.items()
            if shape.gpus
        }
        done, waiting = (
            ray.wait(list(tests), num_returns=len(tests), timeout=SECONDS_FOR_GPUS)
            if tests
            else ([], [])
        )
        for test in waiting:
            ray.cancel(test, force=True)
        found = {tests[test]: _gpu_from(test) for test in done}
        usable = sorted({gpu.remark for gpu in found.values() if gpu.usable})
        failed = {node: gpu for node, gpu in found.items() if not gpu.usable}
        if failed and usable:  # Ray would send work to both
            raise Refusal(
                *(
                    f"node {node[:8]}: its GPU cannot be used ({gpu.remark}), and others can. "
                    "Start Ray there with --num-gpus=0."
                    for node, gpu in failed.items()
                )
            )
        return next(iter(failed.values()), Gpu(True, ", ".join(usable) or "none is free to test"))

    def _shapes(self) -> list[Shape]:
        return [*self.admitted.values(), *self._launchable]

    def _sizing_of_live(self, request: Request) -> Sizing:
        return sizing.size_workers(request, [*self.admitted.values()], self.device, self._memory)

    def _unmet(self) -> str | None:
        return sizing.unmet(self._setup.resources, self._shapes())

    def _await_workers(self, promised: int) -> None:
        """`ray up` returns before its workers join, and only they can say if they have GPUs."""
        started, told = time.monotonic(), False
        while promised:
            self._look()
            up = sum(node["Alive"] for node in ray.nodes()) - 1
            patience = self._setup.resources.wait_for_nodes
            if not self._unmet():
                patience = min(patience, SECONDS_FOR_STRAGGLERS)
            if up >= promised or self._faults or time.monotonic() - started > patience:
                return
            if not told:
                self._tell(Notice(f"Waiting for the cluster's workers: {up} of {promised} are up."))
                told = True
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def _mind_the_wait(self, request: Request) -> None:
        patience = self._setup.resources.wait_for_nodes
        if self._sizing_of_live(request).workers:
            self._stranded_since = None
        elif self._stranded_since is None:
            self._stranded_since = time.monotonic()
            self._tell(
                Notice(f"No node that is up can do this work. Waiting up to {patience:g} s.")
            )
        elif time.monotonic() - self._stranded_since > patience:
            raise Halt(
                f"the cluster has had no node for this work for {patience:g} s. See `ray status`, "
                "or raise resources.wait_for_nodes, and run the same command again."
            )

    def _look(self) -> bool:
        """Forget dead nodes and check new ones. Returns whether an answer is outstanding."""
        self._looked = time.monotonic()
        nodes = {
            node["NodeID"]: node
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        }
        self.admitted = {key: shape for key, shape in self.admitted.items() if key in nodes}
        outstanding = False
        for key in nodes.keys() - self.admitted.keys() - self._faults.keys():
            node = nodes[key]
            faults = self._answer(key) if self._setup.address else []
            if faults is None:
                outstanding = True
            elif faults:
                name = f"{node['NodeManagerHostname']}/{key[:8]} at {node['NodeManagerAddress']}"
                self._faults[key] = [f"node {name}: {fault}" for fault in faults]
            else:
                self.admitted[key] = Shape.of(node["Resources"])
        return outstanding

    def _answer(self, node: str) -> list[str] | None:
        """A node's faults, once it has answered. One that is dying is asked until it is dead."""
        if node not in self._asked:
            self._asked[node] = self._ask(node), time.monotonic()
        answer, since = self._asked[node]
        if ray.wait([answer], timeout=0)[0]:
            try:
                return ray.get(answer)
            except RayError:
                self._asked[node] = self._ask(node), since
        if time.monotonic() - since > SECONDS_TO_ANSWER:
            return [f"it did not answer in {SECONDS_TO_ANSWER} s. Does its storage hang?"]
        return None

    def _ask(self, node: str) -> Any:
        there = _PROBLEMS.options(scheduling_strategy=_on(node))
        return there.remote(self._version, self._setup.token, self._setup.inputs)

    def _problems(self) -> list[str]:
        return sorted(problem for faults in self._faults.values() for problem in faults)

    def _halt_on_faults(self) -> None:
        if self._faults:
            raise Halt(f"a node that joined is unfit for work: {' '.join(self._problems())}")


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _gpu_from(test: Any) -> Gpu:
    try:
        return ray.get(test)
    except RayError:
        return Gpu(False, "the test of the GPU crashed")
