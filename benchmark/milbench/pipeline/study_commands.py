"""What `check`, `embed`, `run` and `search` do with a study file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from milbench.analysis.results import slide_failures
from milbench.errors import Refusal, count
from milbench.pipeline import describe, plan_text
from milbench.pipeline.extraction import Extractor, extract
from milbench.pipeline.foreign_features import refuse_foreign_features
from milbench.pipeline.gans import fit_gans
from milbench.pipeline.manifest import is_stored, write_manifest
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.publishing import (
    publish,
    remove_outputs,
    set_other_study_aside,
    show_failures,
    write_table,
)
from milbench.pipeline.results import slide_table
from milbench.pipeline.runs import plan_runs, train_runs, untrained, with_external_tests
from milbench.pipeline.searches import plan_searches, run_searches, tuned_groups
from milbench.pipeline.session import at_work
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.trident_layout import link_features
from milbench.runtime.work import Runner
from milbench.storage import refuse_foreign
from milbench.study.plan import Plan, make_plan

ROWS_SHOWN = 40


def check(study: Path, terminal: Terminal, preview: bool = False) -> Outcome:
    plan = make_plan(study)
    if preview:
        refuse_foreign(plan.study.output, plan.study.output.preview)
    table = plan_text.plan_table(plan)
    plan_text.show_plan(plan, terminal)
    terminal.table(table.columns, table.head(ROWS_SHOWN).rows())
    if len(table) > ROWS_SHOWN:
        terminal.say(f"and {count(len(table) - ROWS_SHOWN, 'more configuration')}")
    plan_text.show_parts(plan, terminal)
    plan_text.show_features(plan, terminal)
    failures = slide_failures(slide_table(describe.slide_rows(plan)))
    show_failures(failures, terminal)
    if preview:
        from milbench.pipeline.preview import preview as show_preview

        show_preview(plan, terminal)
    terminal.say(f"Ready to run. Output: {plan.study.output.root}")
    return Outcome(table, failures)


def embed(study: Path, address: str | None, workers: int | None, terminal: Terminal) -> Outcome:
    with _with_features(study, address, workers, terminal) as (plan, _):
        slides = slide_table(describe.slide_rows(plan))
        plan.study.output.published.unlink(missing_ok=True)
        write_table(index := plan.study.output.root / "slides.csv", slides)
        shown = len(plan.notices)
        linked = link_features(plan)
    terminal.notices(plan.notices[shown:])
    for folder in linked:
        terminal.say(f"In TRIDENT's layout: {folder}")
    show_failures(failures := slide_failures(slides), terminal)
    terminal.say(f"Feature files are listed in {index}")
    return Outcome(slides, failures)


def run(
    study: Path, address: str | None, workers: int | None, terminal: Terminal, search: bool = False
) -> Outcome:
    """Without `search`, tuned runs are included only if their searches have already finished."""
    with _with_features(study, address, workers, terminal, search) as (plan, cluster):
        output = plan.study.output
        if (output.root / "features").is_dir():  # links from an earlier `embed`
            link_features(plan)
        groups = plan_runs(plan)
        fit_gans(plan, groups, cluster, terminal)
        searches = plan_searches(plan, groups)
        broken = run_searches(plan, searches, cluster, terminal) if search else {}
        tuned = list(tuned_groups(plan, searches, broken))
        if len(tuned) < len(searches):
            terminal.say("The study has search ranges, which `milbench search` tunes.")
        groups = with_external_tests(groups + tuned)
        if waiting := untrained(plan, groups):
            cluster.start()
        manifest = describe.manifest_of(plan, groups)
        if waiting or not is_stored(output, manifest):
            remove_outputs(output)  # if we are interrupted, none may describe an earlier study
            write_manifest(output, manifest)
        if waiting:
            _import_publishers()
            train_runs(plan, groups, waiting, cluster, terminal)
        else:
            terminal.say("Every run is already trained.")
        cluster.close()
        results = publish(output, manifest, terminal, plan.study.mlflow.uri, rebuild=False).results
    return Outcome(results.runs, results.failures)


@contextmanager
def _with_features(
    study: Path, address: str | None, workers: int | None, terminal: Terminal, search: bool = False
) -> Iterator[tuple[Plan, Runner]]:
    plan = make_plan(study)
    if search and not plan.study.search.has_ranges:
        raise Refusal(
            "the study has nothing to search. Add ranges, such as "
            "`search: {training: {lr: {low: 1e-5, high: 1e-2, log: true}}}`."
        )
    output, resources = plan.study.output, plan.study.resources
    with at_work(output, _needed_by_nodes(plan), resources, address, workers, terminal) as cluster:
        plan.study.digests.save()
        if typing := [each.typed for each in plan.datasets.values() if each.typed.unseen]:
            extractor = Extractor(plan.inventory, output, resources, cluster, terminal)
            for typed in typing:
                assert typed.encoder
                extractor.look_at_thumbnails(typed.encoder, typed.unseen)
            plan = make_plan(study, plan.study.digests)
        plan_text.show_plan(plan, terminal)
        shown = len(plan.notices)
        extract(plan, cluster, terminal)
        refuse_foreign_features(plan)
        terminal.notices(plan.notices[shown:])
        set_other_study_aside(output, plan.study.name, terminal)
        yield plan, cluster


def _import_publishers() -> None:
    """While Ray starts, and not when the user waits for the report."""
    for module in ("milbench.reporting.page", "milbench.pipeline.tracking"):
        with suppress(Exception):  # it comes up again where it can be reported
            import_module(module)


def _needed_by_nodes(plan: Plan) -> list[Path]:
    return [
        *(s.path for s in plan.inventory.sources.values() if s.recipe and s.status == "ok"),
        *(outline.path for each in plan.datasets.values() for outline in each.outlines.values()),
    ]
