"""A dataset's slides under one tiling and encoder: their keys, and what the store already has."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from milbench.cohort.cohort import Cohort
from milbench.errors import Refusal, SlideError, describe, some
from milbench.features import ready_made, store, tile_files
from milbench.features.weights import EncoderSpec
from milbench.slides.reader import Slide
from milbench.slides.tiling import Recipe
from milbench.storage import content_key
from milbench.study.schema import Entry, Study

# Raise a stage's version when the same inputs would give it another result.
FEATURES_VERSION = IMPORT_VERSION = 1
READY_MADE = "precomputed"
NO_TISSUE = "no tile holds enough tissue. Lower tiling.min_tissue if there is some."


@dataclass
class SlideState:
    """How far one slide has come. The features stage fills it in."""

    path: Path
    stamp: str = ""
    digest: str | None = None
    header: store.FeatureHeader | None = None
    stored: bool = False
    status: str = "ok"
    reason: str | None = None

    def fail(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason

    @property
    def pending(self) -> bool:
        return self.status == "ok" and not self.stored


@dataclass(frozen=True, eq=False)
class FeatureSet:
    dataset: str
    recipe: Recipe
    encoder: Entry[EncoderSpec] | None
    """None for ready-made features."""
    slides: dict[str, SlideState] = field(default_factory=dict)

    @property
    def names(self) -> dict[str, str]:
        encoder = self.encoder.label if self.encoder else READY_MADE
        return {"dataset": self.dataset, "encoder": encoder, "stain": "none"}

    @property
    def has_coords(self) -> bool:
        return all(slide.header.has_coords for slide in self.slides.values() if slide.header)

    @property
    def width(self) -> int | None:
        """Of ready-made features. An encoder's own is not known before it runs."""
        widths = (slide.header.width for slide in self.slides.values() if slide.header)
        return None if self.encoder else next(widths)

    def stored_keys(self) -> dict[str, str]:
        return {name: self.key(slide.digest) for name, slide in self.slides.items() if slide.stored}

    def key(self, digest: str | None) -> str:
        assert digest is not None
        if self.encoder is None:
            return content_key(IMPORT_VERSION, digest)
        spec = self.encoder.value
        return content_key(
            FEATURES_VERSION, self.recipe.key(digest), spec.key, asdict(spec.shortcuts)
        )


def survey(study: Study, dataset: str, cohort: Cohort) -> list[FeatureSet]:
    """Find each slide in the store, or else read its header to learn whether it can be used."""
    settings = study.datasets[dataset]
    recipe = Recipe(study.tiling, settings.mpp, study.seed)
    encoders = study.encoders if settings.slides else [None]
    feature_sets = [FeatureSet(dataset, recipe, encoder) for encoder in encoders]

    def look(path: Path) -> list[SlideState]:
        states = [SlideState(path) for _ in feature_sets]
        try:
            stamp = study.digests.stamp(path)
            for features, state in zip(feature_sets, states, strict=True):
                state.stamp, state.digest = stamp, study.digests.recall(stamp)
                look_in_store(study, features, state)
            if any(state.pending for state in states):
                _look_at_file(states[0], recipe if settings.slides else None)
        except (SlideError, OSError) as error:
            for state in states:
                state.fail("unusable", describe(error))
        return states

    with ThreadPoolExecutor(8 if settings.slides else 1) as pool:  # h5py lets in one thread only
        for name, states in zip(cohort.files, pool.map(look, cohort.files.values()), strict=True):
            for features, state in zip(feature_sets, states, strict=True):
                features.slides[name] = state
    for features in feature_sets:
        _refuse_if_hopeless(features)
    return feature_sets


def look_in_store(study: Study, features: FeatureSet, state: SlideState) -> None:
    if state.digest is None:
        return
    if header := store.read_header(study.output.features(features.key(state.digest))):
        state.header, state.stored = header, True
    elif features.encoder is not None:
        tiles = tile_files.read_tiles(study.output.tiles(features.recipe.key(state.digest)))
        if tiles is not None and not len(tiles.coords):
            state.fail("no tissue", NO_TISSUE)


def _look_at_file(state: SlideState, recipe: Recipe | None) -> None:
    if recipe is None:
        state.header = ready_made.inspect(state.path)
        return
    with Slide(state.path) as slide:
        recipe.tiling.footprint(slide.resolution(recipe.fallback_mpp))


def _refuse_if_hopeless(features: FeatureSet) -> None:
    states = features.slides.values()
    if all(state.status != "ok" for state in states):
        name, first = next(iter(features.slides.items()))
        raise Refusal(f"none of its files can be used. The first, {name}: {first.reason}")
    widths = defaultdict(list)
    for state in states:
        if state.header:
            widths[state.header.width].append(state.path.name)
    if len(widths) > 1:
        found = "; ".join(f"{width} in {some(names, 3)}" for width, names in widths.items())
        raise Refusal(f"its features differ in width: {found}. Use one encoder's files only.")
