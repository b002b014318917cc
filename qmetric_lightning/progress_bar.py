"""A progress bar for long measurements."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

LONG_COST = 2**30
"""Estimated nanoseconds from which work gets a bar: half of two seconds, as estimates are rough."""


@contextmanager
def progress_bar(title: str, total: float, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar. It shows in a terminal or notebook, then goes."""
    if not show:
        yield lambda work: None
        return
    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=True, disable=not is_seen) as progress:
        yield partial(progress.advance, progress.add_task(escape(title), total=total))
