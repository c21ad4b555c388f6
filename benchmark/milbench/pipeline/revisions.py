"""What a run's key holds beyond what the first release's did.

Each entry is there only where it changes the result, so that all other stored runs stay valid.
"""

from dataclasses import replace
from functools import lru_cache

import torch

from milbench.augment import Augmentation
from milbench.augment.chain import Chain
from milbench.features import store
from milbench.models import BagByBag, Model
from milbench.models.tile_vote import TileVote
from milbench.pipeline.specs import Method, RunSpec, SplitData
from milbench.storage import content_key
from milbench.study.inventory import Inventory
from milbench.training import automatic
from milbench.training.folds import NestedRun
from milbench.training.loop import kind_of_run
from milbench.training.scaling import Sums


class Revisions:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._of_methods: dict[tuple[str, str], dict[str, object]] = {}
        self._sums = lru_cache(1)(self._read_sums)

    def added_to(self, spec: RunSpec) -> RunSpec:
        method, data = spec.method, spec.data
        if not data.train:
            return spec
        if (key := (method.key, data.files_key)) not in self._of_methods:
            self._of_methods[key] = self._of_method(method, data)
        found = self._of_methods[key].copy()
        if found.pop("positive", False) and data.positive == 0:
            found["positive"] = 0
        if found.pop("own loss", False) and data.val:
            found["kept epoch"] = "by log loss"
        if issubclass(kind_of_run(method.model.type, method.training), NestedRun):
            found["inner folds"] = [automatic.VERSION, content_key(data.patients)]
        if method.training.standardize and self._scaling(data) == "guarded":
            found["scaling"] = "guarded"
        return replace(spec, revisions=found)

    def _of_method(self, method: Method, data: SplitData) -> dict[str, object]:
        header = self._inventory.header(next(iter(data.files.values())))
        assert header is not None
        try:
            with torch.random.fork_rng(devices=[]):
                model = method.model.build(header.width, len(data.classes))
            augmentation = method.augmentation.build()
        except Exception:  # noqa: BLE001 - its runs fail, and say why
            return {}
        batched = isinstance(model, BagByBag) and method.training.batch_size > 1
        steps = augmentation.steps if isinstance(augmentation, Chain) else []
        plain = type(model).loss is Model.loss and type(model).probabilities is Model.probabilities
        applies = {
            "own loss": not (plain or isinstance(model, TileVote)),
            "positive": model.uses_positive and not method.training.other_from,
            "noise in batches": batched and model.noise_per_tile > 0,
            "epochs of steps": any(type(s).epoch is not Augmentation.epoch for s in steps),
        }
        return {name: True for name, holds in applies.items() if holds}

    def _scaling(self, data: SplitData) -> str:
        """Whether the scaler holds back a feature that is not the same in all tiles."""
        digests, stamp = self._inventory.digests, content_key(data.fitting_key, data.files_key)
        if not digests.recall(stamp, "scaling"):
            everything = self._sums(tuple(data.files.values()))
            rows = [row for row, name in enumerate(data.files) if name in data.train]
            training = Sums(everything.totals[rows], [everything.tiles[row] for row in rows])
            least, faint = training.guards()
            guarded = (faint | (least > training.moments()[1])) & (everything.moments()[1] > 0)
            digests.remember(stamp, "guarded" if guarded.any() else "plain", "scaling")
            digests.save()
        return digests.recall(stamp, "scaling")

    def _read_sums(self, keys: tuple[str, ...]) -> Sums:
        paths = map(self._inventory.output.features, keys)
        totals, tiles = zip(*map(store.read_sums, paths), strict=True)
        return Sums(torch.stack(list(map(torch.from_numpy, totals))), tiles)
