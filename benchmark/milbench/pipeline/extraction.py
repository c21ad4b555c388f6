"""The features stage: brings every slide of a plan into the store, or says why not."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from milbench.errors import SlideError, describe, some
from milbench.features import ready_made, store
from milbench.pipeline.fitting import fit_encoders, fit_stains
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.workers.embedder import EmbedJob, SlideEmbedder
from milbench.pipeline.workers.tiler import TileJob, Tiler
from milbench.runtime.cluster import Cluster
from milbench.runtime.work import Failure
from milbench.storage import file_digest
from milbench.study.inventory import Source
from milbench.study.plan import Plan

UNSEEN = "its files did not reach the output folder. Do all nodes share it?"


def extract(plan: Plan, cluster: Cluster, terminal: Terminal) -> None:
    _import(plan, terminal)
    _tile(plan, cluster, terminal)
    fit_stains(plan, cluster, terminal)
    fit_encoders(plan, cluster, terminal)
    _embed(plan, cluster, terminal)
    _thin(plan)
    plan.notices.extend(_identical_files(plan))


def _import(plan: Plan, terminal: Terminal) -> None:
    inventory = plan.inventory

    def import_one(source: Source) -> None:
        try:
            source.digest = source.digest or file_digest(source.path)
            if not inventory.header(source.key):
                ready_made.import_features(source.path, inventory.output.features(source.key))
        except (SlideError, OSError) as error:
            source.fail("unusable", describe(error))

    sources = [s for s in inventory.sources.values() if s.status == "ok" and s.recipe is None]
    sources = [source for source in sources if not (source.digest and inventory.header(source.key))]
    with (
        terminal.progress("Importing", len(sources), "files") as advance,
        ThreadPoolExecutor(2) as pool,
    ):
        for source, _ in zip(sources, pool.map(import_one, sources), strict=True):
            if source.digest:
                inventory.learn_digest(source, source.digest)
                inventory.digests.save()
            advance(1)


def _tile(plan: Plan, cluster: Cluster, terminal: Terminal) -> None:
    inventory = plan.inventory
    waiting = [
        (source, TileJob(source.path, source.digest, source.recipe, source.mpp))
        for source in inventory.sources.values()
        if source.status == "ok" and source.recipe and source.tiles is None
    ]
    results = cluster.map("tasks", partial(Tiler, inventory.output), [job for _, job in waiting])
    with terminal.progress("Tiling", len(waiting), "slides") as advance:
        for index, result in results:
            source, _ = waiting[index]
            if not isinstance(result, Failure):
                inventory.learn_digest(source, result)
                inventory.digests.save()
            if source.tiles is None:
                source.fail("failed", result.reason if isinstance(result, Failure) else UNSEEN)
            advance(1)


def _embed(plan: Plan, cluster: Cluster, terminal: Terminal) -> None:
    study, inventory = plan.study, plan.inventory
    for encoder in study.encoders:
        waiting: dict[str, tuple[int, EmbedJob]] = {}
        for features in (each for each in plan.feature_sets if each.encoder is encoder):
            stain = features.stain.value
            for source in features.usable().values():
                if (key := features.key(source)) not in waiting and not inventory.header(key):
                    assert features.encoder_key
                    colours = stain and source.colours[stain.name]
                    change = (stain, colours, features.reference) if colours else None
                    job = EmbedJob(source.path, source.key, key, features.encoder_key, change)
                    waiting[key] = source.tiles or 0, job
        if not waiting:
            continue
        cluster.start()
        encoder.value.export(study.output.encoder(encoder.value.key))

        # Large slides start first, so that no worker is left with one at the end.
        sized = sorted(waiting.values(), key=lambda item: (item[1].encoder, -item[0]))
        results = cluster.map(
            "actors",
            partial(SlideEmbedder, study.output, encoder.value),
            [job for _, job in sized],
            workers_per_gpu=1,
            cores_per_gpu_worker=study.resources.readers_per_gpu,
        )
        total = sum(tiles for tiles, _ in sized)
        with terminal.progress(f"Embedding with {encoder.label}", total, "tiles") as advance:
            for index, result in results:
                tiles, job = sized[index]
                if not inventory.header(job.features):
                    reason = result.reason if isinstance(result, Failure) else UNSEEN
                    inventory.failures[job.features] = reason
                advance(tiles)


def _thin(plan: Plan) -> None:
    """Make the smaller bags of datasets with `max_tiles`: the same tiles under every encoder."""
    inventory = plan.inventory
    for features in (each for each in plan.feature_sets if each.max_tiles):
        for source in features.usable().values():
            whole, bag = features.key(source), features.bag_key(source)
            if features.max_tiles and inventory.header(whole) and not inventory.header(bag):
                paths = inventory.output.features(whole), inventory.output.features(bag)
                store.write_subset(*paths, features.max_tiles, [features.seed, int(source.key, 16)])


def _identical_files(plan: Plan) -> Iterator[str]:
    for name, dataset in plan.datasets.items():
        copies = defaultdict(list)
        for own in (dataset, *filter(None, [plan.datasets.get(dataset.external_for or "")])):
            for slide, patient in own.cohort.slides.select("slide_id", "patient_id").rows():
                if (source := own.sources[slide]).status == "ok":
                    copies[source.digest].append((slide, patient))
        shared = [
            " = ".join(slide for slide, _ in pairs[:3])
            for pairs in copies.values()
            if len({patient for _, patient in pairs}) > 1
        ]
        if shared:
            yield (
                f"{name}: Different patients have identical files ({some(shared, 5)}), which can "
                "put one slide on both sides of a split. Correct the table or the files."
            )
