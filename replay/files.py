"""Atomic file writes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from simulator.errors import InputError


@contextmanager
def atomic_write_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` if the block raises no exception."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Give a file name.")
    try:
        if path.exists() and not path.is_file():
            yield path  # a pipe or a device, such as /dev/stdout, must not be replaced by a regular file
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".adreplay-", dir=target.parent) as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def write_files(directory: str | os.PathLike[str], contents: dict[str, str]) -> None:
    """Write `contents`, keyed by file name. No file is replaced until all are written."""
    with ExitStack() as stack:
        for name, text in contents.items():
            temporary_path = stack.enter_context(atomic_write_path(Path(directory, name)))
            temporary_path.write_text(text, encoding="utf-8", newline="\n")


def validate_output_paths(outputs: Iterable[str | os.PathLike[str]], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise `InputError` before any work starts if an output is one of `inputs`, or has a file as a parent."""
    inputs = list(inputs)
    for output in map(Path, outputs):
        if output.exists() and any(output.samefile(input_path) for input_path in inputs):
            raise InputError(f"{output} is an input of this run, and would be overwritten. Choose another name.")
        ancestor = next(directory for directory in output.absolute().parents if directory.exists())
        if not ancestor.is_dir():
            raise InputError(f"Cannot write {output}: {ancestor} is a file, not a directory.")
