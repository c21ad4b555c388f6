"""Reads each configuration's settings from the manifest, and its size from its weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from milbench.analysis.setups import IS_TUNED, Setup
from milbench.pipeline.manifest import ConfigurationEntry, DatasetEntry, Manifest
from milbench.pipeline.records import WEIGHTS, Record
from milbench.storage import OutputFolder

NOT_LEARNED = ("running_mean", "running_var", "num_batches_tracked")


def setup_rows(
    output: OutputFolder, manifest: Manifest, finished: Mapping[str, Record]
) -> Iterator[dict[str, str]]:
    """`finished` has the record of each run that did not fail, by its key."""
    for configuration in manifest.configurations:
        dataset = manifest.datasets[configuration.names["dataset"]]
        setup = _setup(output, configuration, dataset, finished)
        yield configuration.names | {"setup": setup.as_json()}


def _setup(
    output: OutputFolder,
    configuration: ConfigurationEntry,
    dataset: DatasetEntry,
    finished: Mapping[str, Record],
) -> Setup:
    def stated(section: str) -> dict[str, str]:
        own = (name for name in configuration.settings if name.startswith(f"{section}."))
        return {name.partition(".")[2]: configuration.settings[name] for name in own}

    def tuned(section: str) -> dict[str, str]:
        return {name: value for name, value in stated(section).items() if value == IS_TUNED}

    # Runs with the same settings have the same size, so one file of each kind is opened.
    kinds = {str(run.chosen): run for run in configuration.runs if run.key in finished}.values()
    sizes = {
        _parameters(output.run(run.trained) / WEIGHTS) // finished[run.key].members for run in kinds
    }
    records = [finished[run.key] for run in kinds]
    # A study may leave the learning rate to the model, and then only the record knows it.
    rates = (record.lr for record in records)
    lr = configuration.training["lr"] or next(rates, None)
    encoder, names = configuration.encoder, configuration.names
    return Setup(
        model=configuration.model.reference,
        options=configuration.model.options | tuned("model"),
        parameters=sorted(filter(None, sizes)),
        width=records[0].width if records else None,
        training=configuration.training | {"lr": lr} | tuned("training"),
        decision=asdict(configuration.decision),
        augmentations=configuration.augmentations or [names["augmentation"]],
        augmentation_options=stated("augmentation"),
        encoder=(encoder.name or names["encoder"]) if encoder else None,
        simclr=bool(stated("simclr")),
        stain=configuration.stain,
        tiles=_tiles(dataset.encoder_intakes.get(names["encoder"], dataset.intake)),
    )


def _parameters(weights: Path) -> int:
    """From the file's header, without the scaler's. 0 if the file is gone or damaged."""
    try:
        with safe_open(weights, "np") as file:
            return sum(
                math.prod(file.get_slice(name).get_shape())
                for name in file.keys()  # noqa: SIM118
                if name.startswith("model.") and not name.endswith(NOT_LEARNED)
            )
    except (OSError, SafetensorError):
        return 0


def _tiles(intake: dict[str, Any] | None) -> list[tuple[int, float]]:
    readings = (list(intake["types"].values()) or [intake["usual"]]) if intake else []
    tilings = filter(None, (reading["tiling"] for reading in readings))
    return sorted({(tiling["size"], tiling["mpp"]) for tiling in tilings})
