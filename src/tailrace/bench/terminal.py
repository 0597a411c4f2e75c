"""Progress and tables. Text from files and servers is shown as text, never as markup or control codes."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 10
_WIDTH_OF_FILES = 160


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """The first column holds names, and the others figures."""
    columns = [
        Column(Text(header), justify="right" if position else "left", overflow="fold")
        for position, header in enumerate(headers)
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    result = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in rows:
        result.add_row(Text(name), Text(printable(value)))
    return result


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_OF_FILES)
    with console.capture() as captured:
        for part in parts:
            console.print("", part)
    lines = (line.rstrip() + "\n" for line in captured.get().splitlines())
    print("".join(lines).encode(console.encoding, "replace").decode(console.encoding), end="", flush=True)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. A terminal gets a bar, and a log a line now and then."""
    if sys.stderr.isatty():
        columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=1, transient=True) as bar:
            yield partial(bar.advance, bar.add_task("", total=total))
        return
    done, logged_at = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, logged_at
        done += 1
        if time.monotonic() - logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            logged_at = time.monotonic()
            logger.info("%s: %d%s", title, done, of_total)

    of_total = "" if total is None else f" of {total}"
    logger.info("%s: 0%s", title, of_total)
    yield advance
