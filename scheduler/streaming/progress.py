"""A stream's progress bar."""

import contextlib
from collections.abc import Callable, Generator


@contextlib.contextmanager
def progress_bar(total: int | None, count: Callable[[], int]) -> Generator[None]:
    """Draws on standard error. Its own thread reads `count`, so an item pays nothing for it."""
    from rich import console, live, progress  # importing it takes longer than many a stream

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    task = bar.add_task("", total=total)

    def draw() -> progress.Progress:
        bar.update(task, completed=count())
        return bar

    with live.Live(
        console=console.Console(stderr=True), redirect_stdout=False, get_renderable=draw
    ):
        yield
