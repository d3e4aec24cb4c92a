"""Progress on stderr, for work that outlasts a moment and only on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.5
_enabled = False
_display = threading.Lock()


def enable() -> None:
    """The command line calls this. The Python API stays silent."""
    global _enabled
    _enabled = sys.stderr.isatty()


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount of work just done. Nested calls leave the display to the outer one."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    if not _enabled or not _display.acquire(blocking=False):
        yield advance
        return

    finished = threading.Event()

    def show() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done)
            while not finished.wait(0.1):
                bar.update(task, completed=done)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        finished.set()
        thread.join()
        _display.release()
