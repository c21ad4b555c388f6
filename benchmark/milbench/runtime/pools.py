"""Spreads jobs over Ray tasks or actors, with one job in flight on each worker."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from milbench.runtime.host import RETRIES, Host, Reply, Sizing, died, size_workers
from milbench.runtime.work import Request

Submit = Callable[[bytes], Any]


def run_pool(request: Request, reply: Reply) -> None:
    sizing = size_workers(request)
    new_worker = partial(
        _actor if request.kind == "actors" else _task, ray.put(request.make_worker), sizing
    )
    waiting = list(enumerate(request.jobs))[::-1]
    running: dict[Any, tuple[int, Submit]] = {}

    def feed(submit: Submit) -> None:
        if waiting:  # otherwise the actor is forgotten, which frees its resources
            index, job = waiting.pop()
            running[submit(job)] = index, submit

    def collect(finished: Any) -> None:
        index, submit = running.pop(finished)
        try:
            result = ray.get(finished)
        except RayError:
            traceback.print_exc()
            result, submit = died(), new_worker()
        feed(submit)
        reply((index, result))

    for _ in range(sizing.workers):
        feed(new_worker())
    while running:
        collect(ray.wait(list(running))[0][0])


def _serve_one(make_worker: bytes, sizing: Sizing, job: bytes) -> bytes:
    return Host(make_worker, sizing).serve(job)


_SERVE_ONE: Any = ray.remote(max_retries=RETRIES, scheduling_strategy="SPREAD")(_serve_one)
_HOST: Any = ray.remote(max_restarts=-1, max_task_retries=RETRIES)(Host)


def _task(make_worker: Any, sizing: Sizing) -> Submit:
    return partial(_SERVE_ONE.remote, make_worker, sizing)


def _actor(make_worker: Any, sizing: Sizing) -> Submit:
    actor = _HOST.options(num_cpus=sizing.cores, num_gpus=sizing.gpus).remote(make_worker, sizing)
    return lambda job: actor.serve.remote(job)
