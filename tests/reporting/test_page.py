from dataclasses import replace

import polars as pl
import pytest

from helpers import read_csv
from made_up import results_of
from milbench.analysis.summary import Analysis
from milbench.reporting.cautions import cautions
from milbench.reporting.dataset import DatasetView
from milbench.reporting.latex import latex
from milbench.reporting.page import write_report
from milbench.storage import OutputFolder

HOSTILE = "=<img src=x onerror=alert(1)> $\\bad{$ 5%"


@pytest.fixture
def report(tmp_path, page):
    """Writes a report and opens it, checking that it is whole and asks the network for nothing."""

    def open_report(results):
        (folder := tmp_path / "out").mkdir(exist_ok=True)
        write_report(OutputFolder(folder), Analysis(results))
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(address := (folder / "report.html").as_uri())
        assert events == [address]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 200)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        tables = "[...document.querySelectorAll('.table')]"
        assert page.evaluate(f"{tables}.every(table => table.scrollWidth <= table.clientWidth)")
        assert "`" not in page.inner_text("body")
        links = page.eval_on_selector_all(".files a", "all => all.map(a => a.getAttribute('href'))")
        assert all((folder / link).stat().st_size for link in links)
        return page.inner_text("#findings")

    return open_report


def test_the_report_says_what_is_best_and_shows_every_section(report, page):
    skills = {
        ("mean", "none"): 0.2,
        ("mean", "mix"): 0.2,
        ("abmil", "none"): 2.0,
        ("abmil", "mix"): 2.1,
    }
    findings = report(results_of(skills, splits=10, seeds=2, patients=60))
    assert "d: abmil · " in findings
    assert "Worse than guessing" in page.inner_text(".notices")
    assert "cannot be told apart from abmil · " in findings
    assert "abmil beats mean in 2 settings" in findings
    assert len(page.query_selector_all("img")) == 9
    assert {"Variance", "Sites", "Cost", "Wins and losses"} < set(
        page.locator("h3").all_inner_texts()
    )


def test_users_names_stay_text_everywhere(report, page, tmp_path):
    skills = {(HOSTILE, "none"): 2.0, ("_b", "none"): 0.0}
    results = results_of(skills, dataset="../" + HOSTILE, classes=(HOSTILE, "^.*$", "*"))
    assert HOSTILE in report(results)
    assert not page.query_selector_all("img[src=x]")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (leaderboard,) = tmp_path.glob("out/tables/*leaderboard.csv")
    assert read_csv(leaderboard)["model"][0] == "'" + HOSTILE
    assert r"\$\textbackslash{}bad\{\$ 5\%" in latex(pl.DataFrame({"model": [HOSTILE]}))


def test_a_poor_model_is_named():
    results = results_of({("good", "none"): 3.0, ("noise", "none"): 0.0}, splits=1)
    falling = results.curves.with_columns(val_loss=pl.lit([0.7, 0.6, 0.5]))
    worse, improving = cautions(DatasetView(Analysis(replace(results, curves=falling)), "d"))
    assert "against 0.693: noise." in worse
    assert "by the validation loss: good; noise." in improving


def test_two_hundred_configurations_stay_readable(report, page):
    skills = {(f"model {m}", f"mix {a}"): m / 10 for m in range(20) for a in range(10)}
    assert len(report(results_of(skills, splits=3))) < 900
    assert page.evaluate("Math.max(...[...document.images].map(image => image.height))") < 1000
    assert page.locator("section", has_text="Leaderboard").locator("tbody tr").count() == 200


def test_a_new_report_removes_its_old_files_and_no_others(report, tmp_path):
    report(results_of({("a", "none"): 1.0}, splits=1, dataset="old"))
    (mine := tmp_path / "out" / "figures" / "mine.svg").write_text("<svg/>")
    report(results_of({("a", "none"): 1.0}, splits=1, dataset="new"))
    assert mine.exists()
    assert not list(tmp_path.glob("out/*/old*"))
