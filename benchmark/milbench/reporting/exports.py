"""Each figure as SVG and PDF, and each table as CSV and LaTeX, beside the report."""

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from milbench.cohort.tables import write_csv
from milbench.errors import printable
from milbench.reporting.latex import escaped, latex

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Lists what was written, so that a later report removes our files and never a user's.
LEDGER = ".written"
FOLDERS = ("figures", "tables")


def exported_files(root: Path) -> list[Path]:
    """Each folder's files, and then its list of them."""
    files: list[Path] = []
    for ledger in filter(Path.exists, (root / folder / LEDGER for folder in FOLDERS)):
        names = dict.fromkeys(ledger.read_text(encoding="utf-8").split())
        files += [*(ledger.with_name(Path(name).name) for name in names), ledger]
    return list(filter(Path.exists, files))


def export_figure(root: Path, name: str, figure: Figure) -> list[Path]:
    paths = [_claim(root / "figures", name, suffix) for suffix in ("svg", "pdf")]
    figure.savefig(drawn := io.StringIO(), format="svg", metadata={"Date": None})
    paths[0].write_text(printable(drawn.getvalue()), encoding="utf-8")
    figure.set_layout_engine("none")  # it is laid out now, which is half the work
    figure.savefig(paths[1], metadata={"CreationDate": None})
    return paths


def export_table(root: Path, name: str, shown: pl.DataFrame, data: pl.DataFrame) -> list[Path]:
    paths = [_claim(root / "tables", name, suffix) for suffix in ("csv", "tex")]
    write_csv(data, paths[0])
    paths[1].write_text(latex(shown), encoding="utf-8")
    return paths


def export_prose(root: Path, name: str, paragraphs: list[str]) -> list[Path]:
    paths = [_claim(root / "tables", name, suffix) for suffix in ("txt", "tex")]
    for path, written in zip(paths, (printable, escaped), strict=True):
        path.write_text("\n\n".join(map(written, paragraphs)) + "\n", encoding="utf-8")
    return paths


def _claim(folder: Path, name: str, suffix: str) -> Path:
    folder.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w-]+", "-", name, flags=re.ASCII)[-120:].strip("-")
    path, copies = folder / f"{stem}.{suffix}", 1
    while path.exists():
        path = folder / f"{stem}-{(copies := copies + 1)}.{suffix}"
    with (folder / LEDGER).open("a", encoding="utf-8") as ledger:
        ledger.write(f"{path.name}\n")
    return path
