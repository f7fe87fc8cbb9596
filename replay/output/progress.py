"""Progress output on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
lazy from numba.core import event

COMPILE_NOTICE = "Compiling the inner loops. They are cached, so later runs start faster."


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yield a `progress(done, total)` callback that updates a bar. The bar is shown only on a terminal."""
    console = Console(stderr=True, highlight=False)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not sys.stderr.isatty())
    task = bar.add_task(description, total=None)
    listener = _listen_for_compile(lambda: console.print(COMPILE_NOTICE, style="dim", soft_wrap=True))
    with bar, listener, redirect_stdout(sys.stderr):  # keeps a plug-in's output out of the results
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _listen_for_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` once, when any thread starts to compile. Numba sends no event for a cache hit."""
    once = threading.Lock()

    class Listener(event.Listener):
        def on_start(self, _: event.Event) -> None:
            if once.acquire(blocking=False):
                callback()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield
