"""The worker that trains and tests runs, and writes their files."""

import shutil
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace

from safetensors.torch import save_file

from milbench.errors import Refusal, describe, disk_is_full, gpu_has_failed
from milbench.pipeline.records import SCORES, WEIGHTS, Record, is_waiting, read_record, write_record
from milbench.pipeline.specs import RunSpec
from milbench.pipeline.workers.bench import Bench, load_predictor
from milbench.runtime.work import Seat
from milbench.storage import OutputFolder, content_key, sealed
from milbench.training.loop import train
from milbench.training.predictor import Predictor


class Trainer:
    """Is told the index of a job: runs of one method, which may be stacked."""

    def __init__(self, output: OutputFolder, jobs: Sequence[Sequence[RunSpec]], seat: Seat) -> None:
        self.output, self.jobs, self.bench = output, jobs, Bench(output, seat)

    def __call__(self, job: int) -> None:
        specs = self._waiting(job)
        if len(specs) > 1 and self._attempt(specs) is None:
            return
        # If a stack fails, each goes on its own, so that only the one at fault fails.
        for spec in self._waiting(job):
            if (failure := self._attempt([spec])) is not None:
                write_record(self.output.run(spec.key), failure)

    def _waiting(self, job: int) -> list[RunSpec]:
        """An attempt that broke off may have finished some, and those are never trained again."""
        return [spec for spec in self.jobs[job] if is_waiting(self.output.run(spec.key))]

    def _attempt(self, specs: Sequence[RunSpec]) -> Record | None:
        """Writes the runs' files, or returns the record of a failure."""
        try:
            if specs[0].failure or not all(spec.data.test for spec in specs):
                raise Refusal(specs[0].failure or "every test slide failed.")
            if specs[0].weights_of:
                return self._test_externally(specs[0], specs[0].weights_of)
            self._train(specs)
        except Exception as error:  # a user's model can raise anything
            if disk_is_full(error) or gpu_has_failed(error):
                raise
            traceback.print_exc()
            return Record(failure=describe(error), retry=not isinstance(error, Refusal))
        return None

    def _train(self, specs: Sequence[RunSpec]) -> None:
        started = time.time()
        runs = [self.bench.new_run(spec) for spec in specs]
        checkpoints = self.output.checkpoints(content_key([spec.key for spec in specs]))
        train(runs, self.bench.memory_share, checkpoints)
        seconds = (time.time() - started) / len(specs)
        for spec, run in zip(specs, runs, strict=True):
            record = Record(
                failure=run.failure,
                classes=spec.data.classes,
                width=run.train.slides[0].features.shape[1],
                members=run.settings.members,
                positive=run.train.positive,
                validation=list(
                    zip(spec.data.val.values(), run.kept_scores.tolist(), strict=False)
                ),
                history=run.history,
                precision=run.precision,
                lr=run.settings.lr if run.kept_epoch else None,
                epoch=None if run.failure else run.kept_epoch or None,
                node=self.bench.seat.node,
                started=started,
                seconds=seconds,
            )
            if not run.failure:
                with sealed(self.output.run(spec.key) / WEIGHTS) as temporary:
                    save_file(run.weights(), temporary)
                record = self._tested(spec, run, replace(record, files=[WEIGHTS]))
            write_record(self.output.run(spec.key), record)
        shutil.rmtree(checkpoints, ignore_errors=True)

    def _test_externally(self, spec: RunSpec, source: str) -> Record | None:
        trained = read_record(self.output.run(source))
        if trained is None or trained.failure:
            return Record(failure="its model failed to train.", retry=not trained or trained.retry)
        started = time.time()
        predictor = load_predictor(
            self.output.run(source),
            trained,
            spec.method.model,
            spec.method.training,
            self.bench.seat.device,
        )
        record = self._tested(spec, predictor, replace(trained, files=[]))
        own = replace(
            record,
            history={},
            node=self.bench.seat.node,
            started=started,
            seconds=time.time() - started,
        )
        write_record(self.output.run(spec.key), own)
        return None

    def _tested(self, spec: RunSpec, predictor: Predictor, record: Record) -> Record:
        names, slides = spec.data.test, self.bench.slides(spec.data.files)
        members, scores = predictor.predict([slides[name] for name in names])
        if not members.isfinite().all():
            return replace(record, failure="its test predictions are not finite. Try a lower lr.")
        record = replace(record, test=dict(zip(names, members.tolist(), strict=True)))
        if not spec.keeps_tile_scores:
            return record
        with sealed(self.output.run(spec.key) / SCORES) as temporary:
            save_file(
                {f"bag {n}": s.clone() for n, s in zip(names, scores, strict=True)}, temporary
            )
        return replace(record, files=[*record.files, SCORES])
