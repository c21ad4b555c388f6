"""Makes the demo: a small synthetic cohort of slides, and a study file for it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from milbench.errors import Refusal
from milbench.pipeline.terminal import Terminal
from milbench.slides.synthetic import paint_slide, write_slide
from milbench.storage import atomic, refuse_url, write_text

PATIENTS, SLIDES_EACH = 16, 2
SIDE_MICRONS = 896
STUDY = """\
# A study of synthetic slides. Edit it, and `milbench run` it again: only what changed is computed.
name: synthetic-demo
output: output
datasets:
  synthetic:
    labels: labels.csv
    slides: slides
    positive: tumour
tiling: {mpp: 0.5, size: 256}
encoders: [resnet18.tv_in1k]
models:
  - probe
  - {name: abmil, gated: true}
  - {name: dsmil, query: linear}
augmentations:
  - none
  - {name: intra_mixup, kind: multilinear}
splits: {scheme: kfold, folds: 4, repeats: 2}
training: {epochs: 15}
"""


def write_demo(folder: Path, terminal: Terminal) -> Path:
    """Returns the study file. Files that are already there, edited or not, are kept."""
    refuse_url(folder)
    study, labels = folder / "demo.yaml", folder / "labels.csv"
    if folder.exists() and not study.exists() and (folder.is_file() or any(folder.iterdir())):
        raise Refusal(f"{folder} holds other files. Give the demo a new or empty folder.")
    if not study.exists():
        write_text(study, STUDY)

    def make(number: int) -> str:
        patient, tumour = f"P{number // SLIDES_EACH:02}", number // SLIDES_EACH % 2 == 1
        name = f"{patient}-{number % SLIDES_EACH}"
        mpp, stored_tile = (0.25, 256) if number % 4 in (0, 3) else (0.5, 240)
        if not (path := folder / "slides" / f"{name}.svs").exists():
            image = paint_slide(
                round(SIDE_MICRONS / mpp), mpp, tumour, np.random.default_rng(number)
            )
            with atomic(path) as temporary:
                write_slide(temporary, image, mpp, stored_tile)
        return f"{name},{patient},{'tumour' if tumour else 'normal'}"

    rows = ["slide_id,patient_id,label"]
    total = PATIENTS * SLIDES_EACH
    with (
        terminal.progress("Making synthetic slides", total, "slides") as advance,
        ThreadPoolExecutor(4) as pool,
    ):
        for row in pool.map(make, range(total)):
            rows.append(row)
            advance(1)
    if not labels.exists():
        write_text(labels, "\n".join(rows) + "\n")
    terminal.say(f"Study file: {study}")
    return study
