"""Fits what some feature sets need before they can be embedded: stain references and encoders."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from milbench.errors import Refusal, count, some
from milbench.features import simclr
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.workers.pretrainer import Pretrainer, PretrainJob
from milbench.pipeline.workers.tiler import StainEstimator, StainJob
from milbench.runtime.work import Failure, Runner
from milbench.slides import stain as staining
from milbench.storage import content_key, intact, keyed
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory, Source
from milbench.study.plan import Plan


def estimate_stains(
    inventory: Inventory, feature_sets: Sequence[FeatureSet], cluster: Runner, terminal: Terminal
) -> None:
    output = inventory.output
    stained = [(features, stain) for features in feature_sets if (stain := features.stain.value)]
    wanted = {(s, stain.name) for features, stain in stained for s in features.slides.values()}
    waiting = []
    for source, method in sorted(wanted, key=lambda pair: (pair[0].path, pair[1])):
        if source.status == "ok":
            path = output.colours(content_key(staining.VERSION, source.key, method))
            with suppress(FileNotFoundError, ValueError):
                source.colours[method] = json.loads(path.read_bytes())
            if method not in source.colours:
                waiting.append((source, StainJob(source.path, source.tiles_key, method, path)))

    results = cluster.map("tasks", partial(StainEstimator, output), [job for _, job in waiting])
    with terminal.progress("Estimating stains", len(waiting), "slides") as advance:
        for index, result in results:
            source, job = waiting[index]
            if isinstance(result, Failure):
                source.fail("failed", result.reason)
            else:
                source.colours[job.method] = result
            advance(1)


def fit_stains(plan: Plan) -> None:
    for features in plan.feature_sets:
        if (stain := features.stain.value) is None:
            continue
        estimates = [found for s in features.training if (found := s.colours.get(stain.name))]
        if features.reference is None and estimates:
            features.reference = stain.mean(estimates)
        elif features.reference is None:
            features.failure = "no training slide has stains to take a reference from."
        plain = [n for n, s in features.slides.items() if s.colours.get(stain.name, True) is None]
        notice = (
            f"{features.dataset}: Not normalised by {stain.name}, for too little stain or too few "
            f"colours: {count(len(plain), 'slide')} ({some(plain, 5)})."
        )
        if plain and notice not in plan.notices:
            plan.notices.append(notice)


def fit_encoders(plan: Plan, cluster: Runner, terminal: Terminal) -> None:
    study = plan.study
    tested = {
        source.digest for dataset in plan.datasets.values() for source in dataset.sources.values()
    }
    for label, sources in plan.pretraining.items():
        if copies := [s.path.name for s in sources if s.digest and s.digest in tested]:
            raise Refusal(
                f"encoder {label}: {some(copies, 5)} are copies of slides that are tested on."
            )

    waiting: dict[str, PretrainJob] = {}
    for features in plan.feature_sets:
        if (job := _pretraining(plan, features)) is not None:
            features.encoder_key = job.key
            if not intact(study.output.encoder(job.key)):
                waiting[job.key] = job
    jobs = list(waiting.values())
    for job in jobs:
        job.start.export(study.output.encoder(job.start.key))
    results = cluster.map(
        "actors", partial(Pretrainer, study.output), jobs, workers_per_gpu=1, all_cores=True
    )
    with terminal.progress("Training SimCLR", len(jobs), "encoders") as advance:
        for index, result in results:
            for features in plan.feature_sets:
                if isinstance(result, Failure) and features.encoder_key == jobs[index].key:
                    features.failure = f"SimCLR failed: {result.reason}"
            advance(1)
    plan.notices.extend(_slides_left_out(plan))


def _slides_left_out(plan: Plan) -> Iterator[str]:
    for encoder in plan.study.encoders:
        lost = {s.path.name for s in plan.pretraining.get(encoder.label, []) if s.status != "ok"}
        for key in {each.encoder_key for each in plan.feature_sets if each.encoder is encoder}:
            with suppress(FileNotFoundError):
                record = plan.study.output.encoder(key or "").with_suffix(".json").read_bytes()
                lost.update(json.loads(record)["damaged"])
        if lost:
            yield f"SimCLR for {encoder.label} went without these slides: {some(sorted(lost))}."


def _pretraining(plan: Plan, features: FeatureSet) -> PretrainJob | None:
    if features.encoder is None or (settings := features.encoder.value.simclr) is None:
        return None
    sources: list[Source] = plan.pretraining.get(features.encoder.label, features.training)
    usable = sorted((s for s in sources if s.status == "ok"), key=lambda s: (s.key, s.path))
    slides = [(source.tiles_key, source.path) for source in usable]
    spec, seed = features.encoder.value, plan.study.seed
    recipe = keyed(settings, slides=[source.key for source in usable])
    return PretrainJob(content_key(simclr.VERSION, spec.key, recipe, seed), spec, slides, seed)
