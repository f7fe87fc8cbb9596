"""Input files: paths, directories, globs, zip archives and standard input."""

import glob
import mmap
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
lazy import zipfile

import pyarrow as pa

from replay.logs.columns.formats import FORMATS
from simulator.errors import InputError

READ_ERRORS = (OSError, EOFError, pa.ArrowException)
# Every other file in a directory is read or rejected: silently skipping part of a log would give a wrong result.
_IGNORED_PATTERNS = (
    *(".*", "_*", "~$*", "readme*", "license*", "*.md", "*.crc", "*.md5", "*.sha256", "*.html", "*.pdf", "*.png"),
    *("*.py", "*.ipynb", "*.sql", "*.toml", "*.yaml", "*.yml", "*.xml", "*.npz", "thumbs.db", "desktop.ini"),
    *("*.metadata", "*manifest", "*manifest.csv", "manifest.json"),
    *(pattern for log_format in FORMATS for pattern in log_format.ignored_files),
)


@dataclass(frozen=True)
class InputFile:
    """A file that can be read repeatedly. A pipe or an archive member is copied to a memory-mapped temporary file."""

    label: str
    content: Path | pa.Buffer
    size_and_mtime: tuple[int, int] | None = None

    @classmethod
    def from_path(cls, path: Path) -> InputFile:
        if path == Path("-"):
            return cls.from_stream("standard input", sys.stdin.buffer)
        if path.is_file():
            return cls(str(path), path.resolve(), _stat_file(path))
        with path.open("rb") as pipe:
            return cls.from_stream(str(path), pipe)

    @classmethod
    def from_stream(cls, label: str, stream: IO[bytes]) -> InputFile:
        with TemporaryFile(prefix="adreplay-") as copy:
            shutil.copyfileobj(stream, copy)
            copy.flush()
            content = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ) if copy.tell() else b""
            return cls(label, pa.py_buffer(content))

    def _open_stream(self) -> pa.NativeFile:
        if not isinstance(self.content, Path):
            return pa.BufferReader(self.content)
        if _stat_file(self.content) != self.size_and_mtime:
            raise InputError(f"{self.label} changed while it was being read. Try again, or use a copy.")
        return pa.OSFile(str(self.content))

    @contextmanager
    def open(self, error_types: tuple[type[Exception], ...] = READ_ERRORS) -> Iterator[pa.NativeFile]:
        """Open the file. Any of `error_types` raised inside the block becomes an `InputError` that names the file."""
        try:
            with self._open_stream() as stream:
                yield stream
        except error_types as error:
            raise InputError(f"Cannot read {self.label}, which may be truncated or corrupt: {error}") from error

    def read_magic(self) -> bytes:
        with self._open_stream() as stream:
            return bytes(stream.read(16))

    def iter_zip_members(self) -> Iterator[InputFile]:
        zip_errors = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
        with self.open(zip_errors) as stream, zipfile.ZipFile(stream) as archive:
            is_workbook = bool({"[Content_Types].xml", "mimetype"}.intersection(archive.namelist()))
            for member in () if is_workbook else archive.infolist():
                if not member.is_dir() and all(map(_is_log_name, member.filename.split("/"))):
                    with archive.open(member) as content:
                        yield InputFile.from_stream(f"{self.label}/{member.filename}", content)
        if is_workbook:
            raise InputError(f"{self.label} is an Excel workbook or a similar office document. Save it as CSV.")


def _stat_file(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _is_log_name(name: str) -> bool:
    return not any(fnmatchcase(name.lower(), pattern) for pattern in _IGNORED_PATTERNS)


def _iter_files(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in ancestors:  # a symlink may point to an ancestor directory
        for child in sorted(path.iterdir()):
            if _is_log_name(child.name):
                yield from _iter_files(child, ancestors | {path.resolve()})


def _is_result_file(path: Path) -> bool:
    """Return whether `path` is an adreplay result, a baseline, or the timeline saved with a result."""
    if path.name == "timeline.csv":
        return path.with_name("result.json").exists()
    if path.suffix != ".json":
        return False
    with path.open("rb") as file:
        return file.read(64).split()[:2] == [b"{", b'"format":']


def expand_path(name: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Return (file, root) pairs. Only directories below `root` are parsed as `column=value` partitions."""
    if not os.fspath(name):
        raise InputError("The log's path is empty. Pass a file, a directory or a glob pattern.")
    root = Path(os.path.expanduser(name))
    matches = [root]
    if not root.exists() and name != "-":
        matches = [path for path in sorted(map(Path, glob.glob(str(root), recursive=True))) if _is_log_name(path.name)]
        if not matches:
            raise InputError(f"There is no file or directory {os.fspath(name)}.")
        root = next(parent for parent in root.parents if not glob.has_magic(str(parent)))
    files = [file for path in matches for file in _iter_files(path) if file == root or not _is_result_file(file)]
    if not files:
        raise InputError(f"There is no log file in {os.fspath(name)}.")
    return ((file, root) for file in files)
