"""The features stage: brings every slide of a plan into the store, or says why not."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from milbench.errors import SlideError, describe, disk_is_full
from milbench.features import ready_made, store
from milbench.features.tile_files import read_tiles
from milbench.features.weights import EncoderSpec
from milbench.pipeline.file_checks import damage_notices, refuse_copies_across_parts
from milbench.pipeline.fitting import estimate_stains, fit_encoders, fit_stains
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.tile_labels import label_tiles
from milbench.pipeline.workers.embedder import EmbedJob, SlideEmbedder, Thumbnailer
from milbench.pipeline.workers.tiler import TileJob, Tiler
from milbench.resources import Resources
from milbench.runtime.local import Local
from milbench.runtime.work import Failure, Runner
from milbench.storage import OutputFolder, content_key, size_of
from milbench.study import types
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory, Source
from milbench.study.plan import Plan

UNSEEN = "its files did not reach the output folder. Do all nodes share it?"


def extract(plan: Plan, runner: Runner, terminal: Terminal) -> None:
    study = plan.study
    extractor = Extractor(plan.inventory, study.output, study.resources, runner, terminal)
    extractor.prepare(plan.feature_sets)
    refuse_copies_across_parts(plan)
    fit_stains(plan)
    fit_encoders(plan, runner, terminal)
    extractor.embed(plan.feature_sets)
    label_tiles(plan, runner, terminal)
    plan.notices.extend(damage_notices(plan))


@dataclass(frozen=True)
class Extractor:
    """The steps that a study and a prediction share."""

    inventory: Inventory
    weights: OutputFolder
    """Where the encoders' weights are stored."""
    resources: Resources
    runner: Runner
    terminal: Terminal

    def look_at_thumbnails(self, encoder: EncoderSpec, slides: Sequence[Path]) -> None:
        digests, weights = self.inventory.digests, self.weights.encoder(encoder.key)
        stamps = [digests.stamp(path) for path in slides]
        encoder.export(weights)
        results = self.runner.map("actors", partial(Thumbnailer, encoder, weights), slides)
        with self.terminal.progress("Embedding thumbnails", len(slides), "slides") as advance:
            for index, result in results:
                features = [] if isinstance(result, Failure) else result
                digests.remember(stamps[index], features, types.fact(encoder))
                digests.save()
                advance(1)

    def prepare(self, feature_sets: Sequence[FeatureSet]) -> None:
        """All that comes before anything is fitted."""
        self._import()
        self._tile()
        estimate_stains(self.inventory, feature_sets, self.runner, self.terminal)

    def embed(self, feature_sets: Sequence[FeatureSet]) -> None:
        by_encoder = defaultdict(list)
        for features in feature_sets:
            if features.encoder:
                by_encoder[features.encoder.label].append(features)
        for alike in by_encoder.values():
            self._embed(alike)
        for features in feature_sets:
            self._limit_damage(features)
        for features in feature_sets:
            self._form_bags(features)

    def _import(self) -> None:
        inventory = self.inventory

        def import_one(source: Source) -> None:
            try:
                source.digest = source.digest or content_key(source.files)
                source.key = source.import_key
                if not inventory.header(source.key):
                    destination = inventory.output.features(source.key)
                    ready_made.import_features(source.path, destination, source.mpp)
            except (SlideError, OSError) as error:
                if disk_is_full(error):
                    raise
                source.fail("unusable", describe(error))

        sources = [s for s in inventory.sources.values() if s.status == "ok" and s.recipe is None]
        sources = [s for s in sources if not (s.digest and inventory.header(s.key))]
        with (
            self.terminal.progress("Importing", len(sources), "files") as advance,
            ThreadPoolExecutor(2) as pool,
        ):
            for source, _ in zip(sources, pool.map(import_one, sources), strict=True):
                if source.digest:
                    inventory.learn_digest(source, source.digest)
                    inventory.digests.save()
                advance(1)

    def _tile(self) -> None:
        inventory = self.inventory
        waiting = [
            (source, TileJob(source.path, source.digest, source.recipe, source.mpp))
            for source in inventory.sources.values()
            if source.status == "ok" and source.recipe and source.mpp and source.tiles is None
        ]
        # Large slides start first, so that no worker is left with one at the end.
        waiting.sort(key=lambda pair: -size_of(pair[0].path))
        jobs = [job for _, job in waiting]
        results = self.runner.map("tasks", partial(Tiler, inventory.output), jobs)
        with self.terminal.progress("Tiling", len(waiting), "slides") as advance:
            for index, result in results:
                source, _ = waiting[index]
                if not isinstance(result, Failure):
                    inventory.learn_digest(source, result)
                    inventory.digests.save()
                if source.tiles is None:
                    source.fail("failed", result.reason if isinstance(result, Failure) else UNSEEN)
                advance(1)

    def _embed(self, feature_sets: Sequence[FeatureSet]) -> None:
        inventory, encoder = self.inventory, feature_sets[0].encoder
        waiting: dict[str, tuple[int, EmbedJob]] = {}
        for features in feature_sets:
            for source in features.usable().values():
                if (key := features.key(source)) not in waiting and not inventory.header(key):
                    waiting[key] = source.tiles or 0, _job(features, source)
        if not waiting or not encoder:
            return
        self.runner.start()
        if any(job.encoder == encoder.value.key for _, job in waiting.values()):
            encoder.value.export(self.weights.encoder(encoder.value.key))
        sized = sorted(waiting.values(), key=lambda item: (item[1].encoder, -item[0]))
        folders = inventory.output, self.weights
        results = self.runner.map(
            "actors",
            partial(SlideEmbedder, *folders, encoder.value, self.resources.staging),
            [job for _, job in sized],
            workers_per_gpu=(sharing := self.resources.embedders_per_gpu),
            cores_per_gpu_worker=max(1, self.resources.readers_per_gpu // sharing),
            all_cores=isinstance(self.runner, Local),
        )
        total, seconds = sum(tiles for tiles, _ in sized), Counter[str]()
        with self.terminal.progress(f"Embedding with {encoder.label}", total, "tiles") as advance:
            for index, result in results:
                tiles, job = sized[index]
                if not inventory.header(job.features):
                    reason = result.reason if isinstance(result, Failure) else UNSEEN
                    inventory.failures[job.features] = reason
                seconds.update({} if isinstance(result, Failure) else result)
                advance(tiles)
        if seconds and (share := seconds["waiting"] / seconds["all"]) >= 0.1:
            self.terminal.say(f"The encoder waited for tiles {share:.0%} of the time.")

    def _limit_damage(self, features: FeatureSet) -> None:
        for source in features.usable().values():
            key = features.key(source)
            if (header := self.inventory.header(key)) and header.damaged:
                source.limit_damage(read_tiles(self.inventory.output.features(key)))

    def _form_bags(self, features: FeatureSet) -> None:
        """Thin them to `max_tiles`, to the same tiles under every encoder, and pool patients'."""
        inventory, path = self.inventory, self.inventory.output.features
        for source in features.usable().values() if features.max_tiles else ():
            whole, bag = features.key(source), features.bag_key(source)
            if features.max_tiles and inventory.header(whole) and not inventory.header(bag):
                store.write_subset(path(whole), path(bag), features.max_tiles, features.seed)
        for pooled, slides in features.bags(inventory).values():
            if not inventory.header(pooled):
                store.write_pooled([path(key) for key in slides.values()], path(pooled))


def _job(features: FeatureSet, source: Source) -> EmbedJob:
    assert features.encoder_key
    assert source.recipe
    stain = features.stain.value
    colours = stain and source.colours[stain.name]
    return EmbedJob(
        source.path,
        source.recipe.tiling,
        source.tiles_key,
        features.key(source),
        features.encoder_key,
        features.made_by(source.recipe.tiling),
        (stain, colours, features.reference) if colours else None,
    )
