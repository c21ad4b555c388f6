"""What shows only once the files have been read: copies of one slide, and corrupt tiles."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from milbench.errors import Problems, count, some
from milbench.features import copies
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory
from milbench.study.plan import Plan
from milbench.study.prepared import Prepared

# How far a copy's tiles lie from the original's, as a share of the distance between a bag's own
# tiles. JPEG at quality 50 moves ResNet18's by up to 0.45, and other slides lie at about 1 or more.
EQUAL, ROUNDED, RECOMPRESSED = 0.002, 0.05, 0.5
FEWEST_TILES, FEWEST_BAGS = 8, 6  # with fewer, slides may be that close by chance
LOST_TILES = 0.1


class Slide(NamedTuple):
    dataset: Prepared
    name: str


Copies = list[Slide]


def refuse_copies_across_parts(plan: Plan) -> None:
    """One file under two ids is a leak that no table shows. This needs no features."""
    _refuse(plan, "identical files", partial(_identical_files, plan))


def refuse_equal_bags_across_parts(plan: Plan) -> None:
    """The same for files whose bytes differ, as far as their features are in the store."""
    _refuse(plan, "slides with the same features", partial(_equal_bags, plan))


def damage_notices(plan: Plan) -> Iterator[str]:
    lost = {
        source.path.name: header.damaged
        for features in plan.feature_sets
        for source in features.usable().values()
        if (header := plan.inventory.header(features.key(source))) and header.damaged
    }
    if lost:
        named = some(f"{name} ({count(tiles, 'tile')})" for name, tiles in lost.items())
        yield f"Corrupt tiles were left out of {named}. The feature files hold their corners."


def _refuse(plan: Plan, what: str, find: Callable[[list[str]], Iterable[Copies]]) -> None:
    problems = Problems()
    for name, dataset in plan.datasets.items():
        trained_on = dataset.external_for or name
        others = [other for other, each in plan.datasets.items() if each.other_for == trained_on]
        leaks = find(list(dict.fromkeys([name, trained_on, *others])))
        if named := sorted(" = ".join(slide.name for slide in alike[:3]) for alike in leaks):
            remedy = "Remove the copies from the table, or give them one patient."
            problems.add(
                f"dataset {name}: {what} lie in different parts of a split: {some(named, 5)}. "
                + ("Remove the copies from one table." if dataset.external_for else remedy)
            )
    problems.refuse_if_any()


def _identical_files(plan: Plan, names: list[str]) -> list[Copies]:
    by_digest = defaultdict(list)
    for dataset in (plan.datasets[name] for name in names):
        for slide, source in dataset.sources.items():
            if source.status == "ok":
                by_digest[source.digest].append(Slide(dataset, slide))
    return [alike for alike in by_digest.values() if len(alike) > 1 and _apart(alike)]


def _equal_bags(plan: Plan, names: list[str]) -> Iterator[Copies]:
    inventory, path = plan.inventory, plan.inventory.output.features
    stored = [
        (Slide(plan.datasets[features.dataset], slide), key, header.tiles)
        for features in _comparable(plan.feature_sets, names)
        for slide, source in features.usable().items()
        if (header := inventory.header(key := features.key(source)))
    ]
    if len(stored) < 2:
        return
    slides, keys, tiles = zip(*stored, strict=True)
    sketches = [_once(inventory, key, "sketch", partial(copies.sketch, path(key))) for key in keys]
    around = copies.Neighbourhood(np.array(sketches))
    ready_made = plan.datasets[names[0]].ready_made

    def distances(a: int, b: int) -> tuple[float, float | None]:
        measure = partial(copies.tile_distances, path(keys[a]), path(keys[b]))
        return _once(inventory, f"{keys[a]} {keys[b]}", "tile distances", measure)

    def are_copies(a: int, b: int) -> bool:
        across, spacing = distances(a, b)
        # A bag of one tile has only the other bags to be measured against.
        spacing = spacing or around.usual_distance
        if across <= EQUAL * spacing:
            return True
        limit = RECOMPRESSED if tiles[a] >= FEWEST_TILES else ROUNDED * ready_made
        if across > limit * spacing or len(keys) < FEWEST_BAGS:
            return False
        # Slides that merely look alike are no closer to each other than to a third.
        return across <= limit * distances(a, around.next_nearest(a, besides=b))[0]

    for a, b in around.close_pairs():
        pair = [slides[a], slides[b]]
        if abs(tiles[a] - tiles[b]) <= LOST_TILES * tiles[a] and _apart(pair) and are_copies(a, b):
            yield pair


def _comparable(feature_sets: list[FeatureSet], names: list[str]) -> list[FeatureSet]:
    """One for each dataset, of the same encoder and stain. A copy shows under any of them."""
    alike = defaultdict(list)
    for features in feature_sets:
        if features.dataset in names:
            alike[features.names["encoder"], features.stain.label, features.split].append(features)
    return max(alike.values(), key=len, default=[])


def _once(inventory: Inventory, key: str, fact: str, measure: Callable[[], Any]) -> Any:
    """So that a rerun reads no features."""
    if (known := inventory.digests.recall(key, fact)) is None:
        inventory.digests.remember(key, known := measure(), fact)
    return known


def _apart(alike: Copies) -> bool:
    def part(slide: Slide, split: str) -> str | None:
        return "train" if slide.dataset.other_for else slide.dataset.splits[split].get(slide.name)

    splits = alike[0].dataset.splits
    return any(len({part(slide, split) for slide in alike} - {None}) > 1 for split in splits)
