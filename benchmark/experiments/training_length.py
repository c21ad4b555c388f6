"""Milbench's own choice of how long to train, beside the best number of epochs in hindsight.

    cd benchmark && python -m experiments.training_length STUDY EPOCHS

The study states neither `epochs` nor `validation`. Each model is also trained for EPOCHS epochs at
the fixed learning rate, and tested after each of them. The table has means over the splits.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from milbench.pipeline.extraction import extract
from milbench.pipeline.runs import plan_runs
from milbench.pipeline.specs import RunSpec
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.workers.bench import Bench
from milbench.runtime.local import Local
from milbench.runtime.work import Seat
from milbench.study.plan import make_plan
from milbench.training.classification import Scored
from milbench.training.loop import train
from milbench.training.run import Run


def compare(study: Path, epochs: int) -> None:
    extract(plan := make_plan(study), runner := Local(), Terminal(quiet=True))
    bench = Bench(plan.study.output, Seat("", runner.device(), 1, 1.0))
    for group in plan_runs(plan):
        names, started = group.configuration.names, time.process_time()
        labels = plan.datasets[names["dataset"]].labels
        specs = [run.spec for run in group.runs]
        own = np.mean([_automatic(bench, spec, labels) for spec in specs], 0)
        line = "{dataset}, {model}: ".format(**names) + "AUC {:.3f}, log loss {:.2f}".format(*own)
        line += f", {own[2]:.1f} epochs, {time.process_time() - started:.0f} s"
        if epochs and own[2]:
            fixed = np.mean([_by_epoch(bench, spec, labels, epochs) for spec in specs], 0)
            for epoch in (fixed[:, 0].argmax(), epochs - 1):
                line += "; {} epochs: {:.3f}, {:.2f}".format(epoch + 1, *fixed[epoch])
        print(line, flush=True)


def _automatic(bench: Bench, spec: RunSpec, labels: dict[str, int]) -> list[float]:
    train([run := bench.new_run(spec)])
    return [*_scores(bench, spec, run, labels), run.kept_epoch]


def _by_epoch(
    bench: Bench, spec: RunSpec, labels: dict[str, int], epochs: int
) -> list[list[float]]:
    settings = replace(spec.method.training, epochs=epochs)
    run = bench.new_run(replace(spec, method=replace(spec.method, training=settings)))
    found, finish = [], run.finish_epoch

    def finish_and_test(losses: list[float]) -> None:
        finish(losses)
        found.append(_scores(bench, spec, run, labels))

    vars(run)["finish_epoch"] = finish_and_test
    train([run])
    return found


def _scores(bench: Bench, spec: RunSpec, run: Run, labels: dict[str, int]) -> list[float]:
    data, slides = spec.data, bench.slides(spec.data.files)
    found = run.predict([slides[name] for name in data.test]).probabilities.double().numpy()
    truth = np.array([labels[name] for name in data.test])
    scored = Scored(truth, found, data.classes, data.positive)
    return [scored.metric(name)[0] for name in ("auc", "log_loss")]


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare(Path(sys.argv[1]), int(sys.argv[2]))
