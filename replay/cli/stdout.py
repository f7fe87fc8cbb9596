"""Reports a full or closed standard output as `InputError`. Typer and Rich would exit with status 1 instead."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

from simulator.errors import InputError


class _CheckedStream:
    """A stream proxy that raises `InputError` when a write fails."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._stream, name)
        if name in ("write", "flush"):
            return partial(self._call_checked, attribute)
        return _CheckedStream(attribute) if name == "buffer" else attribute

    def _call_checked(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # or the flush at exit fails again
            raise InputError(f"Cannot write to standard output: {error.strerror}.") from None


@contextmanager
def check_stdout_writes() -> Iterator[None]:
    if sys.stdout is None:
        raise InputError("Standard output is closed. To discard it, send it to /dev/null.")
    stream: Any = _CheckedStream(sys.stdout)
    with redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()
