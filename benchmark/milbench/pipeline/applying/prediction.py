"""`predict`: scores new slides or features with one run, or with the runs of all splits."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from milbench.analysis.decision import Decision, Judge, Verdict, best_across, pooled
from milbench.errors import Refusal, count, some, suggest
from milbench.options import declared_options
from milbench.pipeline.applying import new_heatmaps
from milbench.pipeline.applying.answers import (
    NOT_FINITE,
    answer_table,
    seen_in_training,
    show_answers,
    slide_failures,
    store_answers,
)
from milbench.pipeline.applying.choice import Trained, choose, title
from milbench.pipeline.applying.inputs import Inputs, find_inputs
from milbench.pipeline.applying.preprocessing import Preprocessing
from milbench.pipeline.applying.scoring import Scorer, torch_settings_kept
from milbench.pipeline.extraction import Extractor
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.publishing import show_failures
from milbench.pipeline.session import at_work
from milbench.pipeline.terminal import Terminal
from milbench.resources import Device, Resources
from milbench.runtime.local import Local
from milbench.selection import Selection
from milbench.slides.reader import PLAUSIBLE_MPP
from milbench.storage import Digests, OutputFolder, refuse_foreign, refuse_url
from milbench.study.checks import check_writable
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory

MOST_SLIDES_WITHOUT_RAY = 4


@dataclass(frozen=True, kw_only=True)
class Request:
    into: Path | None = None
    table: Path | None = None
    mpp: float | None = None
    regions: Path | None = None
    best: int | None = None
    other: str | None = None
    heatmaps: bool = False
    trust_code: bool = False
    address: str | None = None
    workers: int | None = None
    device: Device | None = None

    def __post_init__(self) -> None:
        refuse_url(self.into or Path())
        if self.device not in (None, *get_args(Device)):
            raise Refusal(
                f"unknown device '{self.device}'. {suggest(self.device, get_args(Device))}"
            )
        rules = get_args(declared_options(Decision)["other"].type)
        if self.other not in (None, *rules):
            raise Refusal(f"unknown rule '{self.other}'. {suggest(self.other, rules)}")
        if self.mpp is not None and not PLAUSIBLE_MPP[0] <= self.mpp <= PLAUSIBLE_MPP[1]:
            raise Refusal(f"mpp must be from {PLAUSIBLE_MPP[0]} to {PLAUSIBLE_MPP[1]:g} µm/px.")
        if self.best is not None and self.best < 1:
            raise Refusal("best must be at least 1.")
        if self.into is None and (self.heatmaps or self.address):
            raise Refusal("`heatmaps` and `address` need a folder. Give one as `into`.")


def predict(
    folder: Path, given: Sequence[Path], selection: Selection, request: Request, terminal: Terminal
) -> Outcome:
    trained = choose(folder, selection, terminal)
    judges, trained = _judges(trained, request)
    rule = judges[0].decision.other
    has_encoder = trained.configuration.encoder is not None
    inputs = find_inputs(given, has_encoder, request.table, trained.dataset.columns)
    resources = Resources(device=request.device or trained.manifest.device)
    # A cluster's GPUs embed, but the bags are scored here, where there may be none.
    elsewhere = request.address and resources.device == "cuda"
    here = Local("auto" if elsewhere else resources.device, announce=terminal.say)
    scorer = Scorer(trained, request.trust_code, here.device())
    members = sum(judge.size for judge in judges)
    ensemble = f", {count(members, 'member')}" if members > len(judges) or request.best else ""
    terminal.say(f"{title(trained.configuration)}: {count(len(judges), 'run')}{ensemble}")
    with _extractor(trained, inputs, request, resources, terminal) as extractor:
        steps = Preprocessing(trained, inputs, request.mpp, request.regions, request.trust_code)
        sets = steps.feature_sets(extractor)
        extractor.runner.close()
        inventory, first = extractor.inventory, next(iter(sets.values()))
        names, verdict, scores = _score(scorer, judges, sets, inventory, request.heatmaps, terminal)
        lost = slide_failures(sets, inventory)
        table = answer_table(trained, first, inventory, names, verdict, rule, lost)
        failures = [f"{name}: {reason}" for name, reason in lost.items()]
        failures += [f"{name}: {NOT_FINITE}" for name in table.filter(reason=NOT_FINITE)[:, 0]]
        terminal.notices(seen_in_training(trained, first))
        store_answers(inventory.output, table, terminal)
        if request.heatmaps:
            by_bag, model = dict(zip(names, scores, strict=True)), title(trained.configuration)
            failures += new_heatmaps.draw_all(model, first, inventory, table, by_bag, terminal)
    show_answers(table, trained, terminal)
    show_failures(failures, terminal)
    if request.into:
        terminal.say(f"Predictions: {OutputFolder(request.into).answers}")
    return Outcome(table, failures)


def _judges(trained: Trained, request: Request) -> tuple[list[Judge], Trained]:
    """And the runs that have any member left."""
    decision = trained.configuration.decision
    decision = replace(decision, other=request.other or decision.other)  # type: ignore[arg-type]
    judges = [record.judge(decision) for _, record in trained.runs]
    if request.best:
        decisions = best_across(decision, judges, request.best)
        kept = [(run, own) for run, own in zip(trained.runs, decisions, strict=True) if own]
        trained = replace(trained, runs=[run for run, _ in kept])
        judges = [record.judge(own) for (_, record), own in kept]
    if decision.other == "trained" and not trained.configuration.training["other_from"]:
        raise Refusal("this model was not trained with a class Other. Choose another rule.")
    if decision.other in ("variance", "both") and all(judge.size < 2 for judge in judges):
        raise Refusal(f"the rule {decision.other} needs a run with at least two members.")
    return judges, trained


@contextmanager
def _extractor(
    trained: Trained, inputs: Inputs, request: Request, resources: Resources, terminal: Terminal
) -> Iterator[Extractor]:
    """The features are kept in `into`, so that the same command resumes."""
    with ExitStack() as stack:
        folder = request.into or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        check_writable((work := OutputFolder(folder.resolve())).root)
        refuse_foreign(work, work.answers, work.heatmaps)
        stack.enter_context(torch_settings_kept())
        needed = [*inputs.paths.values(), trained.output.manifest]
        address = request.address
        cluster = stack.enter_context(
            at_work(work, needed, resources, address, request.workers, terminal)
        )
        few = len(inputs.paths) <= MOST_SLIDES_WITHOUT_RAY and not address
        inventory = Inventory(work, Digests(work, work.root))
        runner = Local(resources.device, work.log) if few else cluster
        yield Extractor(inventory, trained.output, resources, runner, terminal)


def _score(
    scorer: Scorer,
    judges: list[Judge],
    sets: dict[str, FeatureSet],
    inventory: Inventory,
    keep_scores: bool,
    terminal: Terminal,
) -> tuple[list[str], Verdict, list[np.ndarray]]:
    """The bags that every run can score, their verdict, and the runs' mean tile scores."""
    bags = {features: features.bags(inventory) for features in sets.values()}
    names = [name for name in next(iter(bags.values())) if all(name in b for b in bags.values())]
    if not names:
        name, reason = next(iter(slide_failures(sets, inventory).items()))
        raise Refusal(f"none of the files can be used. The first, {name}: {reason}")
    for need in scorer.model.type.needs & {"coordinates", "grid"}:
        headers = {n: inventory.header(next(iter(bags.values()))[n].key) for n in names}
        if bare := [name for name, found in headers.items() if found and need not in found.offers]:
            raise Refusal(f"the model needs the tiles' {need}, which {some(bare, 5)} lack.")
    verdicts, ranks = [], [new_heatmaps.MeanRanks() for _ in names]
    with terminal.progress("Predicting", len(judges), "runs") as advance:
        for (run, record), judge in zip(scorer.trained.runs, judges, strict=True):
            files = [inventory.output.features(bags[sets[run.split]][n].key) for n in names]
            members: list[np.ndarray] = []
            for found in scorer(run, record, files):
                for own, scores in zip(found.members, found.scores, strict=True):
                    if keep_scores:
                        ranks[len(members)].add(scores.numpy())
                    members.append(own.double().numpy())
            verdicts.append(judge(np.array(members)))
            advance(1)
    verdict = pooled(verdicts, [judge.size for judge in judges])
    return names, verdict, [each.mean for each in ranks]
