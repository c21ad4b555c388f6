"""The features stage: brings every slide of a plan into the store, or says why not."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from milbench.errors import SlideError, describe, some
from milbench.features import ready_made, store, tile_files
from milbench.pipeline.embedder import EmbedJob, SlideEmbedder
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.tiler import TileJob, Tiler
from milbench.runtime.cluster import Cluster
from milbench.runtime.work import Failure
from milbench.storage import file_digest
from milbench.study.feature_sets import FeatureSet, SlideState, look_in_store
from milbench.study.plan import Plan

Pending = tuple[FeatureSet, SlideState]


def extract(plan: Plan, cluster: Cluster, terminal: Terminal) -> None:
    _import(plan, terminal)
    _tile(plan, cluster, terminal)
    _embed(plan, cluster, terminal)
    plan.notices.extend(dict.fromkeys(_identical_files(plan)))


def _pending(plan: Plan, from_slides: bool) -> list[Pending]:
    return [
        (features, state)
        for features in plan.feature_sets
        if (features.encoder is not None) == from_slides
        for state in features.slides.values()
        if state.pending
    ]


def _import(plan: Plan, terminal: Terminal) -> None:
    def import_one(pending: Pending) -> SlideState:
        features, state = pending
        try:
            state.digest = state.digest or file_digest(state.path)
            destination = plan.study.output.features(features.key(state.digest))
            if store.read_header(destination) is None:
                ready_made.import_features(state.path, destination)
            state.stored = True
        except (SlideError, OSError) as error:
            state.fail("unusable", describe(error))
        return state

    files = _pending(plan, from_slides=False)
    with (
        terminal.progress("Importing", len(files), "files") as advance,
        ThreadPoolExecutor(2) as pool,
    ):
        for state in pool.map(import_one, files):
            _remember(plan, state)
            advance(1)


def _tile(plan: Plan, cluster: Cluster, terminal: Terminal) -> None:
    """One job for each slide, however many encoders and datasets use its tiles."""
    output = plan.study.output
    users: dict[TileJob, list[Pending]] = defaultdict(list)
    for features, state in _pending(plan, from_slides=True):
        tiles = state.digest and output.tiles(features.recipe.key(state.digest))
        if not tiles or tile_files.read_tiles(tiles) is None:
            users[TileJob(state.path, state.digest, features.recipe)].append((features, state))
    jobs = list(users)
    with terminal.progress("Tiling", len(jobs), "slides") as advance:
        for index, result in cluster.map("tasks", partial(Tiler, output), jobs):
            for features, state in users[jobs[index]]:
                if isinstance(result, Failure):
                    state.fail("failed", result.reason)
                else:
                    state.digest = result
                    _remember(plan, state)
                    look_in_store(plan.study, features, state)
            advance(1)


def _embed(plan: Plan, cluster: Cluster, terminal: Terminal) -> None:
    study = plan.study
    for encoder in study.encoders:
        users: dict[str, list[Pending]] = defaultdict(list)
        for features, state in _pending(plan, from_slides=True):
            if features.encoder is encoder:
                users[features.key(state.digest)].append((features, state))
        if not users:
            continue
        cluster.start()
        if not (weights := study.output.encoder(encoder.value.key)).exists():
            encoder.value.export(weights)  # nodes need neither the network nor the user's cache

        # Large slides start first, so that no worker is left with one at the end.
        sized = [(_embed_job(plan, *pending[0]), pending) for pending in users.values()]
        sized.sort(key=lambda item: -item[0][1])
        results = cluster.map(
            "actors",
            partial(SlideEmbedder, study.output, encoder.value, study.tiling.size),
            [job for (job, _), _ in sized],
            workers_per_gpu=1,
            cores_per_gpu_worker=study.resources.readers_per_gpu,
        )
        total = sum(tiles for (_, tiles), _ in sized)
        with terminal.progress(f"Embedding with {encoder.label}", total, "tiles") as advance:
            for index, result in results:
                (_, tiles), pending = sized[index]
                for features, state in pending:
                    look_in_store(study, features, state)
                    if not state.stored:
                        unseen = (
                            "its features did not reach the output folder. Do all nodes share it?"
                        )
                        state.fail(
                            "failed", result.reason if isinstance(result, Failure) else unseen
                        )
                advance(tiles)


def _embed_job(plan: Plan, features: FeatureSet, state: SlideState) -> tuple[EmbedJob, int]:
    assert state.digest is not None
    output = plan.study.output
    tiles_file = output.tiles(features.recipe.key(state.digest))
    tiles = tile_files.read_tiles(tiles_file)
    job = EmbedJob(state.path, tiles_file, output.features(features.key(state.digest)))
    return job, len(tiles.coords) if tiles else 0


def _remember(plan: Plan, state: SlideState) -> None:
    if state.digest is not None:
        plan.study.digests.remember(state.stamp, state.digest)
        plan.study.digests.save()


def _identical_files(plan: Plan) -> Iterator[str]:
    for features in plan.feature_sets:
        patient_of = dict(
            plan.cohorts[features.dataset].slides.select("slide_id", "patient_id").rows()
        )
        copies = defaultdict(list)
        for name, state in features.slides.items():
            if state.stored:
                copies[state.digest].append(name)
        shared = [
            " = ".join(names[:3])
            for names in copies.values()
            if len({patient_of[n] for n in names}) > 1
        ]
        if shared:
            yield (
                f"{features.dataset}: Different patients have identical files ({some(shared, 5)}), "
                "which can put one slide on both sides of a split. Correct the table or the files."
            )
