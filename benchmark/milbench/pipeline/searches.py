"""The search stage: one search for each configuration and split, and the runs that it chooses.

Searches never share anything, for another split's validation patients are this one's test patients.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from milbench.pipeline.records import read_search, write_search
from milbench.pipeline.revisions import Revisions
from milbench.pipeline.runs import Group, PlannedRun
from milbench.pipeline.specs import SearchSpec
from milbench.pipeline.terminal import Terminal
from milbench.runtime.work import Failure, Runner
from milbench.search_space import best_trial
from milbench.study.plan import Plan


@dataclass(frozen=True)
class Searched:
    group: Group
    splits: dict[str, SearchSpec]


def plan_searches(plan: Plan, groups: list[Group]) -> list[Searched]:
    settings = plan.study.search.settings
    found = []
    for group in (each for each in groups if not each.external_for):
        configuration = group.configuration
        if space := plan.study.search.space(
            configuration.model.label, configuration.augmentation.label
        ):
            splits = {
                run.split: SearchSpec(
                    run.spec, space, settings.objective, settings.prune, settings.trials
                )
                for run in group.runs
                if run.seed_index == 0
            }
            found.append(Searched(group, splits))
    return found


def run_searches(
    plan: Plan, searches: list[Searched], cluster: Runner, terminal: Terminal
) -> dict[str, str]:
    """Returns why any search could not finish, by its key."""
    from milbench.pipeline.workers.searcher import Searcher  # Optuna is imported only if it is used

    unique = {spec.key: spec for searched in searches for spec in searched.splits.values()}
    specs = [spec for spec in unique.values() if not _is_finished(plan, spec)]
    worker = partial(Searcher, plan.study.output, specs)
    results = cluster.map("trials", worker, range(len(specs)), plan.study.resources.trials_per_gpu)
    broken = {}
    with terminal.progress("Searching", sum(spec.budget for spec in specs), "trials") as advance:
        for index, result in results:
            if isinstance(result, Failure):
                broken[specs[index].key] = result.reason
            advance(specs[index].budget)
    return broken


def tuned_groups(plan: Plan, searches: list[Searched], broken: dict[str, str]) -> Iterator[Group]:
    """The runs that test each search's choice, for configurations whose searches have all ended."""
    revisions = Revisions(plan.inventory)
    for searched in searches:
        if all(_is_finished(plan, spec) or spec.key in broken for spec in searched.splits.values()):
            tuned = (
                _tuned(plan, run, searched.splits[run.split], broken) for run in searched.group.runs
            )
            runs = [replace(run, spec=revisions.added_to(run.spec)) for run in tuned]
            yield Group(replace(searched.group.configuration, tuned=True), runs)


def _is_finished(plan: Plan, spec: SearchSpec) -> bool:
    """A search that has gone further holds the trials of any smaller budget."""
    record = read_search(path := plan.study.output.search(spec.key))
    if spec.budget <= len(record.trials) and spec.budget not in record.importance:
        from milbench.runtime.search import importance

        used = record.trials[: spec.budget]
        record.importance[spec.budget] = importance(spec.space, used, spec.minimise)
        write_search(path, record)
    return spec.budget in record.importance


def _tuned(plan: Plan, run: PlannedRun, spec: SearchSpec, broken: dict[str, str]) -> PlannedRun:
    trials = read_search(plan.study.output.search(spec.key)).trials[: spec.budget]
    best = best_trial(trials, spec.minimise)
    if spec.key in broken or best is None:
        reason = broken.get(spec.key) or f"every trial failed, the first because {trials[0].reason}"
        return replace(
            run, spec=replace(run.spec, failure=f"its search failed: {reason}"), search=spec
        )
    method = run.spec.method.with_params(best.params)
    return replace(run, spec=replace(run.spec, method=method), chosen=best.params, search=spec)
