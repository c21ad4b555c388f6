"""What is known of each input file, and what the store already holds."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from milbench.errors import SlideError, describe
from milbench.features import ready_made, store, tile_files
from milbench.features.store import FeatureHeader
from milbench.slides.reader import Slide, resolution
from milbench.slides.stain import Colours
from milbench.slides.tiling import Recipe
from milbench.storage import Digests, OutputFolder, content_key

IMPORT_VERSION = 1  # raise it when the same file would give other features
NO_TISSUE = "no tile holds enough tissue. Lower tiling.min_tissue if there is some."


@dataclass(eq=False)
class Source:
    """One input file, shared by every dataset and feature set that uses it."""

    path: Path
    recipe: Recipe | None
    """None for ready-made features."""
    stamp: str = ""
    digest: str | None = None
    mpp: float = 0.0
    tiles: int | None = None
    """Known once a slide is tiled."""
    shape: FeatureHeader | None = None
    """Of ready-made features."""
    colours: dict[str, Colours | None] = field(default_factory=dict)
    status: str = "ok"
    reason: str | None = None

    def fail(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason

    @cached_property
    def key(self) -> str:
        """Of its tiles, or of its imported features."""
        assert self.digest is not None
        return (
            self.recipe.key(self.digest, self.mpp)
            if self.recipe
            else content_key(IMPORT_VERSION, self.digest)
        )


class Inventory:
    def __init__(self, output: OutputFolder, digests: Digests) -> None:
        self.output, self.digests = output, digests
        self.sources: dict[tuple[Path, Recipe | None], Source] = {}
        self.failures: dict[str, str] = {}
        """Why a feature file could not be made, by its key."""
        self._headers: dict[str, FeatureHeader] = {}

    def survey(self, paths: Iterable[Path], recipe: Recipe | None) -> list[Source]:
        """Find each file in the store, or else read its header to learn whether it can be used."""
        listed = list(paths)
        new = [Source(path, recipe) for path in listed if (path, recipe) not in self.sources]
        with ThreadPoolExecutor(8 if recipe else 1) as pool:  # h5py lets in one thread only
            list(pool.map(self._look, new))
        self.sources |= {(source.path, recipe): source for source in new}
        return [self.sources[path, recipe] for path in listed]

    def header(self, key: str) -> FeatureHeader | None:
        if key not in self._headers and (found := store.read_header(self.output.features(key))):
            self._headers[key] = found
        return self._headers.get(key)

    def learn_digest(self, source: Source, digest: str) -> None:
        source.digest = digest
        self.digests.remember(source.stamp, digest)
        if source.recipe is None:
            source.shape = source.shape or self.header(source.key)
        elif tiles := tile_files.read_tiles(self.output.tiles(source.key)):
            source.tiles = len(tiles.coords)
            if not source.tiles:
                source.fail("no tissue", NO_TISSUE)

    def _look(self, source: Source) -> None:
        try:
            source.stamp = self.digests.stamp(source.path)
            if source.recipe is not None:
                source.mpp = resolution(
                    source.path, self._stated_mpp(source), source.recipe.fallback_mpp
                )
                source.recipe.tiling.footprint(source.mpp)
            if digest := self.digests.recall(source.stamp):
                self.learn_digest(source, digest)
            if source.recipe is None:
                source.shape = source.shape or ready_made.inspect(source.path)
        except (SlideError, OSError) as error:
            source.fail("unusable", describe(error))

    def _stated_mpp(self, source: Source) -> float:
        if (stated := self.digests.recall(source.stamp, "mpp")) is None:
            with Slide(source.path) as slide:
                self.digests.remember(source.stamp, stated := slide.stated_mpp, "mpp")
        return stated
