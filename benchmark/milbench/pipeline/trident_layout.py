"""Shows the store's features in TRIDENT's folder layout, for the tools that read that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from milbench.errors import describe
from milbench.storage import OutputFolder, safe_name
from milbench.study.feature_sets import FeatureSet
from milbench.study.plan import Plan

# In bytes. A file name has 255.
LONGEST_ID = 240


def link_features(plan: Plan) -> list[Path]:
    """Link to every feature set that was embedded here, and return the folders of links."""
    output = OutputFolder(plan.study.output.root.resolve())
    root = output.root / "features"
    links = {
        link: target
        for features in plan.feature_sets
        if features.encoder
        for link, target in _links(plan, features, output, root)
    }
    try:
        for found in list(root.glob("*/*px_overlap/*/*.h5")):
            target = _target(found)
            if target and target.is_relative_to(output.store) and links.get(found) != target:
                _remove(found, root)
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(link):  # else it is right already, or the user's own
                link.symlink_to(os.path.relpath(target, link.parent.resolve()))
    except OSError as error:  # some file systems have no links, and the features are safe anyway
        plan.notices.append(f"Could not link the features below {root} ({describe(error)}).")
        return []
    return sorted({link.parent for link in links if link.parent.name != "patches"})


def _links(
    plan: Plan, features: FeatureSet, output: OutputFolder, root: Path
) -> Iterator[tuple[Path, Path]]:
    parts = [
        features.names["encoder"],
        features.stain.value and features.stain.label,
        features.split,
    ]
    folder = "features_" + "~".join(safe_name(part) for part in parts if part)
    for slide, source in features.usable().items():
        # All of a slide's tiles, whatever `max_tiles`, so that one `patches` serves every encoder.
        whole = output.features(key := features.key(source))
        if source.recipe and (header := plan.inventory.header(key)):
            tiling, name = source.recipe.tiling, safe_name(slide, LONGEST_ID)
            magnification = round(10 / tiling.mpp, 2)  # TRIDENT's unit: 20x is 0.5 µm/px
            job = f"{magnification:g}x_{tiling.size}px_0px_overlap"
            base = root / safe_name(features.dataset) / job
            yield base / folder / f"{name}.h5", whole
            # Rows must match. A feature file has `coords` too, without any tile that was lost.
            tiles = output.tiles(source.tiles_key) if header.tiles == source.tiles else whole
            yield base / "patches" / f"{name}_patches.h5", tiles


def _target(path: Path) -> Path | None:
    if not path.is_symlink():
        return None
    return Path(os.path.normpath(path.parent.resolve() / path.readlink()))


def _remove(link: Path, root: Path) -> None:
    """With the folders that this leaves empty."""
    link.unlink()
    with suppress(OSError):
        for folder in link.relative_to(root).parents:
            (root / folder).rmdir()
