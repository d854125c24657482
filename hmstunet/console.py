"""Messages and progress bars. Both go to stderr, and the `hmstunet` logger's level governs both."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

log = logging.getLogger("hmstunet")
_console = Console(stderr=True)


def printable(text: str) -> str:
    """A file's name may hold control characters, which a terminal would obey."""
    controls = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


class _Handler(logging.Handler):
    """Prints a record as one plain line, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        _console.out(prefix + printable(record.getMessage()), highlight=False)


def show_messages(level: int = logging.INFO) -> None:
    """Turn on the command line's output. As a library, the package shows only warnings."""
    log.handlers[:] = [_Handler()]
    log.setLevel(level)
    log.propagate = False


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar with the time left, shown on a terminal until its work is done."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=_console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=sys.stdout.isatty(),  # results sent to a pipe must stay on stdout
        disable=not (log.isEnabledFor(logging.INFO) and _console.is_terminal),
    ) as progress:
        yield progress


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate under a progress bar."""
    with progress_bar() as progress:
        yield from progress.track(items, total, description=description)
