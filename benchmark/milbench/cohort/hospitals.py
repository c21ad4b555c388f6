"""Finds where each slide came from: in a column of the table, or in a TCGA barcode."""

import re
from collections.abc import Iterable

import polars as pl

from milbench.cohort.barcodes import tissue_source_site
from milbench.cohort.labels import fold_label, is_missing
from milbench.cohort.tables import Table, mapped, words_of

ORIGIN = re.compile(
    r"hospital|cent(er|re|ro)|zentrum|institut(e|ion)?|clinic|klinik(um)?|lab(oratory)?|tss"
    r"|facility|provider"
)
# Any other word makes it something else, as in `tumor_site` and `days_in_hospital`.
QUALIFIER = re.compile(
    r"id|code|name|no|nr|number|of|origin(ating)?|source|tissue|data|study|trial|medical|clinical"
    r"|cancer|pathology|submitting|contributing|referring|treating|recruit\w+|enrol\w+|scan\w*"
    r"|acquisition|collection|patient|cases|model|type|\d+"
)
BODY = re.compile(
    r"(?<![a-z])(?:c\d\d\.\d|(?:left|right|upper|lower|proximal|distal|lobe|colon|ca?ecum|rectum"
    r"|sigmoid|ascending|descending|transverse|ileum|jejunum|duodenum|stomach|antrum|cardia|fundus"
    r"|corpus|bowel|anus|liver|lung|breast|brain|skin|bone|kidney|bladder|prostate|ovary|uterus"
    r"|cervix|pancreas|spleen|thyroid|tongue|tonsil|head|neck|trunk|arm|leg|back|scalp|face|chest"
    r"|abdomen|pelvis|spine|testis|node|primary|frontal|temporal|parietal|occipital|oral|adrenal"
    r"|[lr][uml]l)s?(?![a-z])|lymph|metasta|o?esophag|peritone|omentum|pleura|endometri|extremit"
    r"|colorect|recto|rectal|gastri|hepati|cereb|axill|\w*[lh]arynx|bronch|mediastin)"
)


def site_column(table: Table, among: Iterable[str]) -> str | None:
    """A hospital's column comes before a site's, and that before a scanner's."""
    ranks = {name: rank for name in among if (rank := _rank(name))}
    likeliest_first = sorted(ranks, key=ranks.__getitem__)
    return next((name for name in likeliest_first if _holds_sites(table.cells(name))), None)


def hospitals(rows: pl.DataFrame, table: Table, among: Iterable[str]) -> pl.Series:
    """Of each row. Null where nothing says."""
    found = rows.select(site=mapped("slide_id", tissue_source_site)).to_series()
    column = site_column(table, among)
    if column is None or ("scanner" in words_of(column) and not found.null_count()):
        return found
    cells = table.cells(column).gather(rows["index"]).to_frame("site")
    return cells.select(
        mapped("site", lambda cell: None if is_missing(fold_label(cell)) else cell)
    ).to_series()


def _rank(column: str) -> int | None:
    words = words_of(column)
    rest = [word for word in words if word != "site" and not ORIGIN.fullmatch(word)]
    if not all(map(QUALIFIER.fullmatch, rest)):
        return None
    if any(map(ORIGIN.fullmatch, words)):
        return None if "type" in words else 1
    if "site" in words:
        anatomical = {"cancer", "tissue", "type"} & {*words} and "source" not in words
        return None if anatomical else 2
    return 3 if "scanner" in words else None


def _holds_sites(cells: pl.Series) -> bool:
    """Not places in the body, and not a value of its own in each row."""
    values = [folded for folded in map(fold_label, cells.unique()) if not is_missing(folded)]
    in_the_body = sum(bool(BODY.search(value) and not ORIGIN.search(value)) for value in values)
    return 0 < len(values) < len(cells) and 3 * in_the_body < len(values)
