"""What is known of each input file, and what the store already holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from milbench.errors import SlideError, describe
from milbench.features import ready_made, store, tile_files
from milbench.features.store import FeatureHeader
from milbench.slides import probe
from milbench.slides.reader import resolution
from milbench.slides.stain import Colours
from milbench.slides.tiling import Recipe, Tiles
from milbench.storage import Digests, OutputFolder, content_key

IMPORT_VERSION = 1  # raise it when the same file would give other features
NO_TISSUE = "no tile holds enough tissue. Lower tiling.min_tissue if there is some."
NONE_INSIDE = "no tile of tissue is half inside its regions. To tile it whole, remove their file."


class Wanted(NamedTuple):
    """An input file, and how it is to be read."""

    path: Path
    recipe: Recipe | None
    """None for ready-made features."""
    mpp: float | None = None
    """What the user says of this very slide, which outranks the file."""


@dataclass(eq=False)
class Source:
    """One input file, shared by every dataset and feature set that uses it."""

    path: Path
    recipe: Recipe | None
    mpp: float | None = None
    mpp_from: str | None = None
    """table, file or study."""
    stamp: str = ""
    digest: str | None = None
    key: str = ""
    """Of its tiles' pixels, once it is tiled; or of its imported features."""
    tiles: int | None = None
    """Known once a slide is tiled."""
    shape: FeatureHeader | None = None
    """Of ready-made features."""
    colours: dict[str, Colours | None] = field(default_factory=dict)
    oddity: str | None = None
    status: str = "ok"
    reason: str | None = None

    def fail(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason

    def limit_damage(self, tiles: Tiles | None) -> None:
        """They may have been stored under a more lenient limit."""
        if tiles and self.recipe:
            try:
                total = len(tiles.coords) + len(tiles.damaged)
                self.recipe.tiling.check_damage(tiles.damaged, total)
            except SlideError as error:
                self.fail("failed", str(error))

    @cached_property
    def files(self) -> list[Path]:
        return [self.path] if self.recipe else [self.path, *ready_made.companions(self.path)]

    @cached_property
    def tiles_key(self) -> str:
        """Of the search for its tiles, under which their positions are stored."""
        assert self.recipe and self.digest and self.mpp  # noqa: PT018
        return self.recipe.key(self.digest, self.mpp)

    @property
    def import_key(self) -> str:
        return content_key(IMPORT_VERSION, self.digest, self.mpp)


class Inventory:
    def __init__(self, output: OutputFolder, digests: Digests) -> None:
        self.output, self.digests = output, digests
        self.sources: dict[Wanted, Source] = {}
        self.failures: dict[str, str] = {}
        """Why a feature file could not be made, by its key."""
        self._headers: dict[str, FeatureHeader] = {}

    def survey(self, wanted: Iterable[Wanted]) -> list[Source]:
        """Find each file in the store, or else read its header to learn whether it can be used."""
        listed = list(wanted)
        new = {each: Source(*each) for each in listed if each not in self.sources}
        for source in new.values():
            with _judging(source):
                source.stamp = " ".join(map(self.digests.stamp, source.files))
        self._probe([source for source in new.values() if source.recipe and source.stamp])
        for source in new.values():
            if source.status == "ok":
                with _judging(source):
                    self._look(source)
        self.sources |= new
        return [self.sources[each] for each in listed]

    def header(self, key: str) -> FeatureHeader | None:
        if key not in self._headers and (found := store.read_header(self.output.features(key))):
            self._headers[key] = found
        return self._headers.get(key)

    def learn_digest(self, source: Source, digest: str) -> None:
        source.digest = digest
        self.digests.remember(source.stamp, digest)
        if source.recipe is None:
            source.key = source.import_key
            source.shape = source.shape or self.header(source.key)
        elif tiles := tile_files.read_tiles(self.output.tiles(source.tiles_key)):
            source.key, source.tiles = self._pixels_key(source, tiles), len(tiles.coords)
            if not source.tiles:
                source.fail("no tissue", NONE_INSIDE if source.recipe.outline else NO_TISSUE)
            source.limit_damage(tiles)

    def _pixels_key(self, source: Source, tiles: Tiles) -> str:
        """The first release keyed features by how their tiles were found. Where it stored these
        very tiles, its key stays in use, and so do its features and runs."""
        assert source.recipe and source.digest and source.mpp  # noqa: PT018
        key = content_key(source.digest, tiles)
        earlier = source.recipe.key(source.digest, source.mpp, version=1)
        stored = tile_files.read_tiles(self.output.tiles(earlier))
        if stored and stored.identity == tiles.identity:
            self.digests.remember(key, earlier, "earlier key")  # for other ways to find them
        return self.digests.recall(key, "earlier key") or key

    def _probe(self, slides: list[Source]) -> None:
        unknown = [each for each in slides if not self.digests.recall(each.stamp, "header")]
        for source, found in zip(unknown, probe.probe([s.path for s in unknown]), strict=True):
            if isinstance(found, str):
                source.fail("unusable", found)
            else:
                self.digests.remember(source.stamp, list(found), "header")

    def _look(self, source: Source) -> None:
        if source.recipe is not None:
            header = probe.Header(*self.digests.recall(source.stamp, "header"))
            source.mpp_from = "table"
            if source.mpp is None:
                source.mpp = resolution(source.path, header.mpp, source.recipe.fallback_mpp)
                source.mpp_from = "file" if source.mpp == header.mpp else "study"
                source.oddity = probe.conflict(header)
            source.recipe.tiling.footprint(source.mpp)
        if digest := self.digests.recall(source.stamp):
            self.learn_digest(source, digest)
        if source.recipe is None:
            source.shape = source.shape or ready_made.inspect(source.path, source.mpp)


@contextmanager
def _judging(source: Source) -> Iterator[None]:
    try:
        yield
    except (SlideError, OSError) as error:
        source.fail("unusable", describe(error))
