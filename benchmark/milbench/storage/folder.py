"""Where things lie in an output folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from milbench.storage.keys import content_key

UNSAFE = re.compile(r"[^\w .,+=()@-]|^\.")


@dataclass(frozen=True)
class OutputFolder:
    """Where things lie. Everything under `store/` is named by its content key."""

    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "manifest.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def log(self) -> Path:
        return self.root / "milbench.log"

    @property
    def store(self) -> Path:
        return self.root / "store"

    @property
    def digests(self) -> Path:
        return self.store / "digests.jsonl"

    @property
    def is_ours(self) -> bool:
        """Whether milbench has worked here. Users have folders named `store` too."""
        return any(self.store.glob(self.digests.name)) or any(self.store.glob("features/*.h5.crc"))

    @property
    def tables(self) -> list[Path]:
        """What is rebuilt from the manifest and the store."""
        names = ("results.parquet", "predictions.parquet", "summary.csv", "comparisons.csv")
        more = ("main_effects.csv", "splits.csv", "slides.csv", "report.html")
        return [self.root / name for name in (*names, *more)]

    @property
    def answers(self) -> Path:
        return self.root / "predictions.csv"

    @property
    def heatmaps(self) -> Path:
        return self.root / "heatmaps"

    @property
    def earlier(self) -> Path:
        """Where another study's results, or other predictions, are set aside."""
        return self.root / "earlier"

    def set_aside(self, names: Iterable[str], paths: Iterable[Path]) -> Path:
        """Move these files, in order, into a new folder with the first free one of these names."""
        aside = next(self.earlier / name for name in names if not (self.earlier / name).exists())
        aside.mkdir(parents=True)
        for path in filter(Path.exists, paths):
            (moved := aside / path.relative_to(self.root)).parent.mkdir(exist_ok=True)
            path.rename(moved)
        return aside

    @property
    def own_names(self) -> set[str]:
        """What milbench writes here that could pass for slides or features."""
        paths = (self.store, self.answers, self.heatmaps, self.earlier, *self.tables)
        return {"figures", "tables", "mlartifacts", *(path.name for path in paths)}

    @property
    def published(self) -> Path:
        """Says which state of the study the tables show."""
        return self.store / "published"

    @property
    def tracked(self) -> Path:
        """Says which state of the study the database shows."""
        return self.store / "tracked"

    @property
    def first_study(self) -> Path:
        """Holds the name of the study that had the folder first, once another has come."""
        return self.store / "first-study"

    @property
    def preview(self) -> Path:
        return self.root / "preview.html"

    @property
    def optuna_journal(self) -> Path:
        return self.root / "optuna.log"

    def tiles(self, key: str) -> Path:
        return self.store / "tiles" / f"{key}.h5"

    def thumbnail(self, key: str) -> Path:
        return self.tiles(key).with_suffix(".jpg")

    def features(self, key: str) -> Path:
        return self.store / "features" / f"{key}.h5"

    def encoder(self, key: str) -> Path:
        return self.store / "encoders" / f"{key}.safetensors"

    def tumour(self, key: str) -> Path:
        return self.store / "tumour" / f"{key}.npy"

    def code(self, digest: str) -> Path:
        return self.store / "code" / digest[:24]

    def checkpoints(self, key: str) -> Path:
        return self.store / "checkpoints" / key

    def run(self, key: str) -> Path:
        return self.store / "runs" / key

    def colours(self, key: str) -> Path:
        return self.store / "stains" / f"{key}.json"

    def gan(self, key: str) -> Path:
        return self.store / "gans" / key

    def search(self, key: str) -> Path:
        return self.store / "searches" / f"{key}.json"

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def safe_name(name: str, longest: int = 80) -> str:
    """One part of a path. Usual names stay as they are, and different names stay different."""
    safe = UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)
    if safe and len(safe.encode()) <= longest:
        return safe
    ending = f"%%{content_key(name)}"
    return safe.encode()[: longest - len(ending)].decode(errors="ignore") + ending
