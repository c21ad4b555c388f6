"""The worker that runs one search: its trials in order, on one split's validation part."""

import math
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from milbench.errors import Refusal, describe
from milbench.pipeline.records import read_search, write_search
from milbench.pipeline.specs import SearchSpec
from milbench.pipeline.workers.bench import Bench
from milbench.runtime import search
from milbench.runtime.work import Seat
from milbench.search_space import Trial
from milbench.storage import OutputFolder
from milbench.training.classification import Scored
from milbench.training.loop import train
from milbench.training.predictor import Prediction
from milbench.training.run import Run


class Searcher:
    def __init__(self, output: OutputFolder, specs: Sequence[SearchSpec], seat: Seat) -> None:
        self.output, self.specs, self.bench = output, specs, Bench(output, seat)

    def __call__(self, job: int) -> None:
        spec = self.specs[job]
        record = read_search(path := self.output.search(spec.key))
        trials = search.further_trials(
            spec.space,
            list(record.trials),
            partial(self._try_out, spec),
            spec.start.seed,
            spec.minimise,
        )
        for trial in islice(trials, max(0, spec.budget - len(record.trials))):
            record.trials.append(trial)
            write_search(path, record)

    def _try_out(
        self, spec: SearchSpec, params: dict[str, Any], should_prune: search.ShouldPrune
    ) -> Trial:
        data = spec.start.data
        labels = np.array(list(data.val.values()))
        scores: list[float] = []
        pruned = False

        def after_validation(run: Run) -> None:
            nonlocal pruned
            members = run.kept_scores[: len(labels), :, : len(data.classes)].double()
            probabilities = Prediction(members.clamp_min(1e-300), []).probabilities.numpy()
            score = Scored(labels, probabilities, data.classes, data.positive).metric(
                spec.objective
            )[0]
            if not math.isfinite(score):
                raise Refusal(f"{spec.objective} is undefined on this validation part.")
            scores.append(float(score))
            if should_prune(len(scores), scores[-1]) and spec.prune and run.active:
                pruned, run.active = True, False

        try:
            run = self.bench.new_run(
                replace(spec.start, method=spec.start.method.with_params(params))
            )
            run.after_validation = after_validation
            train([run], self.bench.memory_share)
        except (OSError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise  # no fault of these settings, so it must not be recorded against them
        except Exception as error:  # noqa: BLE001 - a failed trial never stops the search
            traceback.print_exc()
            return Trial(params, "failed", reason=describe(error))
        if run.failure or not scores:
            return Trial(params, "failed", reason=run.failure or "every validation slide failed.")
        return Trial(params, "pruned" if pruned else "complete", scores)
