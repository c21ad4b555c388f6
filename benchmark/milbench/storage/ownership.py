"""Which files of an output folder milbench wrote. It replaces no others.

They have ordinary names, such as summary.csv, that a user's own could share. They are told by
their contents and by the manifest, so this also holds for a folder that was copied or cut short.
"""

import json
import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from milbench.errors import Refusal, some
from milbench.storage.folder import OutputFolder

OWNER_TAG = "milbench.output"
"""On each of our runs in MLflow."""
SIGNATURES = {
    "slides.csv": rb"\Adataset,slide_id,encoder,stain,status,reason,mpp,tiles,features,",
    "predictions.csv": rb"\A\w+_id,prediction,.*,other,tiles,status,reason\b",
    "preview.html": "<title>.* · preview</title>".encode(),
    "mlflow.db": re.escape(OWNER_TAG).encode(),
}
# A path turns `s3://bucket` into `s3:/bucket`. One letter would be a drive.
SCHEME = re.compile(r"[a-z][a-z0-9+.-]+:", re.IGNORECASE)


def refuse_url(path: Path) -> None:
    if len(path.parts) > 1 and SCHEME.fullmatch(path.parts[0]):
        raise Refusal(
            f"{path.parts[0]}//{Path(*path.parts[1:])} is a URL, and only local paths work. "
            "Mount that storage, and give the path at which it is mounted."
        )


def refuse_foreign(output: OutputFolder, *paths: Path) -> None:
    if taken := [path.name for path in paths if path.exists() and not is_ours(output, path)]:
        raise Refusal(
            f"{output.root} holds {some(taken)}, which milbench did not write and would overwrite. "
            "Move that away, or choose another folder."
        )


def is_ours(output: OutputFolder, path: Path) -> bool:
    if path.name in SIGNATURES and _holds(path, SIGNATURES[path.name]):
        return True
    manifest = stored_manifest(output)
    if path == output.optuna_journal:
        runs = (run for each in manifest.get("configurations", ()) for run in each["runs"])
        return any(run["search"] for run in runs)
    if path == output.heatmaps:
        return bool(manifest) or is_ours(output, output.answers)
    if path == output.database:  # if it is damaged, it is set aside
        return output.tracked.exists() and not _holds(path, rb"\ASQLite")
    damaged = output.manifest.exists() and output.run("").is_dir()
    return path in (output.manifest, *output.tables) and (bool(manifest) or damaged)


def stored_manifest(output: OutputFolder) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        if "milbench" in (stored := json.loads(output.manifest.read_bytes()))["versions"]:
            return stored
    return {}


def _holds(path: Path, pattern: bytes) -> bool:
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return bool(re.search(pattern, contents))
    return False
