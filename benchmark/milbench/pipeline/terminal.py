"""What users see while they wait. Their own text is never read as markup."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from milbench.errors import count, printable

SECONDS_BETWEEN_LOG_LINES = 30


@dataclass
class Stage:
    title: str
    total: int
    unit: str
    started: float
    done: int = 0
    ended: float | None = None

    def seconds(self, now: float) -> float:
        return max((self.ended or now) - self.started, 1e-6)

    def state(self, now: float) -> str:
        seconds = self.seconds(now)
        if not self.total:
            return f"{seconds:.1f} s{'' if self.ended else ' so far'}"
        if self.ended:
            rate = self.total / seconds
            return f"{count(self.total, self.unit[:-1])} in {seconds:.1f} s ({rate:,.1f}/s)"
        rate = self.done / seconds
        left = timedelta(seconds=round((self.total - self.done) / rate)) if rate else "?"
        speed = f"{rate:,.{0 if rate > 99 else 2}f}/s"
        return f"{self.done:,}/{self.total:,} {self.unit}, {speed}, {left} left"


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        self.stages: list[Stage] = []
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 200  # a log file has no edge to wrap at

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(printable(text), style=style, soft_wrap=True)

    def notices(self, notices: Iterable[str]) -> None:
        for notice in notices:
            self.say(f"! {notice}", "yellow")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in header:
            table.add_column(printable(title), overflow="fold")
        for row in rows:
            table.add_row(*(printable(str(cell)) for cell in row))
        self._console.print(table)

    @contextmanager
    def stage(self, title: str, total: int = 0, unit: str = "") -> Iterator[Stage]:
        """Shows nothing here, but `milbench status` sees it."""
        self.stages.append(stage := Stage(title, total, unit, time.time()))
        yield stage
        stage.ended = time.time()

    @contextmanager
    def progress(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """A bar with the rate and the time left; in a log file, a line now and then."""
        if not total:
            yield lambda _: None
            return
        live = self._console.is_terminal or self._console.is_jupyter
        columns = (
            TextColumn("{task.fields[title]}", markup=False),
            BarColumn(),
            TextColumn("{task.description}"),
        )
        last_line = time.time()

        def advance(amount: int) -> None:
            nonlocal last_line
            stage.done += amount
            state = stage.state(now := time.time())
            bar.update(task, completed=stage.done, description=state)
            if not live and now - last_line > SECONDS_BETWEEN_LOG_LINES:
                self.say(f"{title}: {state}")
                last_line = now

        with (
            self.stage(title, total, unit) as stage,
            Progress(*columns, console=self._console, transient=True, disable=not live) as bar,
        ):
            task = bar.add_task(
                f"0/{total:,} {unit}, starting", total=total, title=printable(title)
            )
            yield advance
        self.say(f"{title}: {stage.state(time.time())}")
