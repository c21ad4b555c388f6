"""What users see while they wait. Their own text is never read as markup."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from milbench.errors import count

SECONDS_BETWEEN_LOG_LINES = 30


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 200  # a log file has no edge to wrap at

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def notices(self, notices: Iterable[str]) -> None:
        for notice in notices:
            self.say(f"! {notice}", "yellow")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*(str(cell) for cell in row))
        self._console.print(table)

    @contextmanager
    def progress(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """A bar with the rate and the time left; in a log file, a line now and then."""
        live = self._console.is_terminal or self._console.is_jupyter
        columns = (TextColumn(title), BarColumn(), TextColumn("{task.description}"))
        started = last_line = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, last_line
            done += amount
            now = time.monotonic()
            rate = done / (now - started)
            left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
            state = f"{done:,}/{total:,} {unit}, {rate:,.{0 if rate > 99 else 2}f}/s, {left} left"
            bar.update(task, completed=done, description=state)
            if not live and now - last_line > SECONDS_BETWEEN_LOG_LINES:
                self.say(f"{title}: {state}")
                last_line = now

        with Progress(*columns, console=self._console, transient=True, disable=not live) as bar:
            task = bar.add_task(f"0/{total:,} {unit}, starting", total=total)
            yield advance
        if total:
            seconds = time.monotonic() - started
            self.say(
                f"{title}: {count(total, unit[:-1])} in {seconds:.1f} s ({total / seconds:,.1f}/s)"
            )
