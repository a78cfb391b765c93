"""The progress bar of a long run. Only a terminal gets it."""

import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


def progress_bar() -> Progress:
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # Soft wrapping, so that a note above the bar stays one line.
    console = Console(stderr=True, soft_wrap=True)
    return Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty())
