"""Writes `preview.html`: each slide with its mask and tiles, the odd ones first."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from milbench.errors import count
from milbench.slides.reader import Slide
from milbench.slides.tiling import Survey
from milbench.storage import write_text

SIDE = 400
MAX_PICTURES = 400
MUCH_ARTEFACT = 0.1
OUTLYING_RATIO, OUTLYING_SPREADS = 3, 3
TISSUE, ARTEFACT, TILE, DAMAGED = (0, 170, 255), (255, 150, 0), (0, 90, 40), (230, 0, 0)


@dataclass
class Card:
    name: str
    dataset: str
    failure: str | None = None
    tiles: int = 0
    damaged: int = 0
    artefact: float = 0.0
    """The share of all that has colour."""
    jpeg: bytes = b""
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, dataset: str, slide: Slide, found: Survey) -> Card:
        artefact, tissue = cv2.countNonZero(found.artefacts), cv2.countNonZero(found.tissue)
        Image.fromarray(draw(slide, found)).save(jpeg := io.BytesIO(), "JPEG", quality=80)
        tiles, share = found.tiles, artefact / max(1, artefact + tissue)
        counts = len(tiles.coords), len(tiles.damaged)
        return cls(name, dataset, None, *counts, share, jpeg.getvalue())

    @property
    def picture(self) -> str:
        return base64.b64encode(self.jpeg).decode()


def draw(slide: Slide, found: Survey) -> np.ndarray:
    """The scanned area, with the tissue outlined, artefacts filled, and the tiles."""
    raster, tiles = found.overview.raster, found.tiles
    zoom = SIDE / max(raster.shape)
    size = [max(1, round(each * zoom)) for each in raster.shape[::-1]]
    source = found.overview.image
    if zoom > 2 and slide.scanned == (0, 0, slide.width, slide.height):
        source = found.overview.thumbnail(slide, SIDE)
    image, tissue, artefacts = (
        cv2.resize(each, size, interpolation=cv2.INTER_AREA)
        for each in (source, found.tissue * 255, found.artefacts * 255)
    )
    image[artefacts > 127] = ARTEFACT
    contours, _ = cv2.findContours(tissue // 128, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(image, contours, -1, TISSUE)

    def boxes(corners: Sequence[tuple[int, int]] | np.ndarray) -> list[list[int]]:
        low = np.reshape(corners, (-1, 2)) - raster.corner
        edges = np.hstack([low, low + tiles.footprint]) * zoom / raster.cell
        return np.unique(edges.round().astype(int), axis=0).tolist()

    # Tiles of a few pixels merge into a tint, through which the tissue still shows.
    lines = image.copy()
    for left, top, right, bottom in boxes(tiles.coords):
        cv2.rectangle(lines, (left, top), (right, bottom), TILE)
    strength = 0.8 if tiles.footprint * zoom / raster.cell > 8 else 0.35
    image = cv2.addWeighted(lines, strength, image, 1 - strength, 0)
    for left, top, right, bottom in boxes(tiles.damaged):
        cv2.rectangle(image, (left, top), (right, bottom), DAMAGED, cv2.FILLED)
    return image


def odd_first(cards: Sequence[Card]) -> list[Card]:
    """Sorts the cards, and notes on each what is odd about it."""
    usual = {}
    for dataset in {card.dataset for card in cards if card.tiles}:
        logs = np.log([card.tiles for card in cards if card.tiles and card.dataset == dataset])
        spread = 1.4826 * np.median(np.abs(logs - np.median(logs)))  # a robust standard deviation
        usual[dataset] = np.median(logs), max(OUTLYING_SPREADS * spread, math.log(OUTLYING_RATIO))

    def judge(card: Card) -> tuple[int, float]:
        if card.failure or not card.tiles:
            card.remarks = [card.failure or "no tissue"]
            return 3 if card.failure else 2, card.artefact
        middle, limit = usual[card.dataset]
        distance = abs(math.log(card.tiles) - middle) / limit
        remarks = {
            count(card.damaged, "corrupt tile"): card.damaged > 0,
            f"{card.artefact:.0%} ink or edge": card.artefact > MUCH_ARTEFACT,
            f"the median is {count(round(math.exp(middle)), 'tile')}": distance > 1,
        }
        card.remarks = [remark for remark, holds in remarks.items() if holds]
        return bool(card.remarks), max(distance, card.artefact / MUCH_ARTEFACT)

    return sorted(cards, key=judge, reverse=True)


def write_contact_sheet(
    path: Path, title: str, cards: Sequence[Card], estimates: Sequence[Sequence[str]], basis: str
) -> None:
    """`estimates` is a table with its header, and `basis` says what it rests on."""
    templates = Environment(
        loader=PackageLoader("milbench.reporting"), autoescape=True, undefined=StrictUndefined
    )
    colours = {"tissue": TISSUE, "tile": TILE, "ink or edge": ARTEFACT, "corrupt": DAMAGED}
    page = templates.get_template("preview.html").render(
        title=title,
        cards=cards,
        pictures=MAX_PICTURES,
        estimates=estimates,
        basis=basis,
        colours=colours,
        count=count,
    )
    write_text(path, page)
