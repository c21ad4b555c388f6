"""The files of one slide's heatmap."""

import json
import math
import warnings
from contextlib import suppress
from pathlib import Path

import matplotlib
import numpy as np
import polars as pl
from matplotlib.figure import Figure

from milbench.errors import SlideError
from milbench.reporting import figures, overlay
from milbench.slides.reader import DamagedRegion, Slide
from milbench.slides.tiling import Tiles
from milbench.storage import atomic, write_text

SIDE, DPI = 1400, 150
TOP_TILES, MOST_TOP_TILES = 12, 200


def write_heatmap(
    stem: Path,
    slide: Slide | None,
    thumbnail: Path | None,
    tiles: Tiles,
    table: pl.DataFrame,
    caption: list[str],
    top: int,
) -> list[Path]:
    """`table` has each tile's x, y, score and percentile."""
    picture, zoom = overlay.background(tiles, thumbnail, SIDE)
    if slide is not None:
        size = slide.width, slide.height
        if tiles.extent not in (None, size) or (tiles.coords.max(0) >= size).any():
            raise SlideError(f"the tiles do not fit {slide.path.name}. Is it the right slide?")
        picture, zoom = slide.thumbnail(SIDE), SIDE / max(size)
    painted = overlay.overlay(picture, zoom, tiles, table["score"].to_numpy())
    files = [Path(f"{stem}.png"), Path(f"{stem}.geojson")]
    write_text(
        files[1], json.dumps(_geojson(table, tiles, slide.offset if slide else tiles.offset))
    )
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _save(_side_by_side(picture, painted, zoom, caption), files[0])
        if slide is not None and top:
            files.append(Path(f"{stem}-top-tiles.png"))
            _save(
                _top_tiles(
                    slide, tiles, table.drop_nulls("score").top_k(top, by="score"), caption[0]
                ),
                files[2],
            )
    return files


def _side_by_side(
    picture: np.ndarray, painted: np.ndarray, zoom: float, caption: list[str]
) -> Figure:
    height, width = picture.shape[:2]
    wide = width > 1.6 * height
    size = (
        (10, 18 * height / width + 1.6)
        if wide
        else (min(16, 16 * width / height + 3), min(7.6, 7.4 * height / width) + 1)
    )
    figure = Figure(figsize=size, layout="compressed")
    panels = figure.subplots(1 + wide, 2 - wide, sharex=True, sharey=True)
    for axes, image in zip(panels, (picture, painted), strict=True):
        axes.imshow(image, extent=(0, width / zoom, height / zoom, 0))
    panels[0].set(ylabel="level-0 pixels")
    figures.percentile_bar(figure, panels)
    figure.suptitle("\n".join(caption), fontsize=11)
    return figure


def _top_tiles(slide: Slide, tiles: Tiles, best: pl.DataFrame, title: str) -> Figure:
    size = min(tiles.size, 512)
    view, found = slide.view(tiles.footprint, size), {}
    ranked = best.sort("score", descending=True).with_row_index("place", 1)
    for place, x, y, score in ranked.sort("y", "x").select("place", "x", "y", "score").rows():
        pixels = np.full((size, size, 3), 255, np.uint8)
        with suppress(DamagedRegion):
            view.read(x, y, pixels)
        found[place] = pixels, f"{place}. at ({x}, {y}): {score:.3g}"
    columns = min(len(found), max(4, math.ceil(math.sqrt(len(found)))))
    rows = math.ceil(len(found) / columns)
    figure = Figure(figsize=(max(6, 2.1 * columns), 2.25 * rows + 0.4), layout="constrained")
    for place, (pixels, text) in found.items():
        axes = figure.add_subplot(rows, columns, place, title=text)
        axes.imshow(pixels)
        axes.set_axis_off()
    figure.suptitle(title, fontsize=11)
    return figure


def _geojson(table: pl.DataFrame, tiles: Tiles, offset: tuple[int, int]) -> dict[str, object]:
    """QuPath counts the file's own pixels, from the corner of the scanned area."""
    scored = table.drop_nulls("score")
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]) * tiles.footprint
    rings = (scored.select("x", "y").to_numpy()[:, None] - offset + square) / tiles.stretch
    shades = overlay.colours(scored["percentile"].to_numpy()).tolist()
    measurements = scored.select("score", "percentile").rows(named=True)
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"objectType": "tile", "color": colour, "measurements": values},
        }
        for ring, colour, values in zip(
            rings.round().astype(int).tolist(), shades, measurements, strict=True
        )
    ]
    return {"type": "FeatureCollection", "features": features}


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
