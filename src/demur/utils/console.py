"""The logger and progress bars, which write to standard error, and tables formatted as text or Markdown."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

type TextTable = list[list[str]]

logger = logging.getLogger("demur")
console = Console(stderr=True)


def track_progress[T](
    steps: Iterable[T], description: str, total: int | None, advance: Callable[[T], int] = lambda _: 1
) -> Iterator[T]:
    """Yield `steps`, advancing a progress bar by `advance(step)`. Only rank 0 shows it, in a terminal or notebook."""
    if not (console.is_terminal or console.is_jupyter) or os.environ.get("RANK", "0") != "0":
        yield from steps
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        for step in steps:
            yield step
            bar.advance(task, advance(step))


def format_percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Return a fraction and its confidence interval in percent, such as `5.0 (3.2–7.4)`, or a dash for None."""
    if value is None:
        return "–"
    return f"{100 * value:.1f}" + (f" ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})" if interval else "")


def format_rate(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Return a fraction with a percent sign, for use outside a table: a setting as `0.25%`, or a measurement with
    its confidence interval as `5.0% (3.2–7.4%)`. Return a dash for None."""
    if value is None:
        return "–"
    return f"{value:.1%} ({100 * interval[0]:.1f}–{interval[1]:.1%})" if interval else f"{100 * value:g}%"


def format_text_table(table: TextTable, left_aligned_count: int = 1) -> str:
    """Return `table` as plain text, with the first `left_aligned_count` columns left-aligned and the others right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    specs = [f"{'<' if index < left_aligned_count else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in table)


def format_markdown_table(rows: TextTable) -> str:
    """Return a Markdown table whose header is the first row."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
