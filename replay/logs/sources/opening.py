"""Opens paths, directories, globs and in-memory tables as `Source` objects."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from replay.logs.columns.formats import normalize_name
from replay.logs.sources.files import InputFile, expand_path
from replay.logs.sources.parquet import ParquetSource
from replay.logs.sources.source import INPUT_FILES_KEY, PREPARED_KEY, InMemorySource, Source, Spool, SpooledSource
from replay.logs.sources.text import build_encoding_error, iter_blocks
from replay.logs.threads import map_in_threads
from simulator.errors import InputError
lazy from replay.logs.sources.delimited import DelimitedSource
lazy from replay.logs.sources.json_lines import JsonLinesSource

_PREDICTION_COLUMNS = {"arm", "impression_id", "timestamp", "score", "shown", "clicked"}


def _is_output(source: Source, sibling_names: set[str]) -> bool:
    """Return whether `source` is a predictions file, or a log that was prepared from the files in `sibling_names`."""
    if PREPARED_KEY not in source.metadata:
        return source.types.keys() >= _PREDICTION_COLUMNS
    input_files = source.metadata.get(INPUT_FILES_KEY)
    if input_files is None:  # format 1 does not record its input files
        return any(not name.endswith(".parquet") for name in sibling_names)
    return bool(input_files) and sibling_names >= set(os.fsdecode(input_files).split("/"))


@dataclass
class SourceOpener:
    """Opens each file once, even if it is specified twice."""

    encoding: str | None
    decimal: str | None
    role_names: Collection[str]
    files: dict[Path, Path] = field(default_factory=dict)  # resolved path -> path as specified
    skipped_outputs: list[Path] = field(default_factory=list)  # files that adreplay wrote
    spool: Spool = field(default_factory=Spool)

    def open(self, inputs: Any, label: str) -> list[Source]:
        if inputs is None:
            return []
        sources: list[Source] = []
        for item in inputs if isinstance(inputs, list | tuple) else [inputs]:
            if isinstance(item, pa.Table) or (hasattr(item, "iloc") and hasattr(item, "columns")):
                sources.append(InMemorySource(item, label))
            elif isinstance(item, str | os.PathLike):
                try:
                    sources += self._open_files(item)
                except OSError as error:
                    raise InputError(f"Cannot read {error.filename or item}: {error.strerror or error}.") from error
            else:
                raise InputError(f"Expected a path, a pandas DataFrame or a pyarrow Table, got {type(item).__name__}.")
        return sources

    def _open_files(self, name: str | os.PathLike[str]) -> list[Source]:
        """Open the files that `name` matches. Skip predictions and prepared logs, unless there are no other files."""
        pending = {path.resolve(): (path, root) for path, root in expand_path(name) if path.resolve() not in self.files}
        opened = dict(zip(pending, map_in_threads(lambda pair: self._open_path(*pair), pending.values()), strict=True))
        names = {path.name for path in [*opened, *self.files]}
        outputs = [path for path in opened if any(_is_output(source, names - {path.name}) for source in opened[path])]
        if len(outputs) < len(opened):
            opened = {path: sources for path, sources in opened.items() if path not in outputs}
            self.skipped_outputs += [pending[path][0] for path in outputs]
        self.files |= {path: pending[path][0] for path in opened}
        return list(chain(*opened.values()))

    def _open_path(self, path: Path, root: Path) -> list[Source]:
        sources = list(self._iter_sources(InputFile.from_path(path)))
        for source in sources:
            pairs = (segment.partition("=") for segment in Path(source.label).parts[len(root.parts) : -1])
            source.partition = {
                normalize_name(unquote(name)): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                for name, equals, value in pairs
                if name and equals
            }
        return sources

    def _iter_sources(self, file: InputFile) -> Iterator[Source]:
        magic = file.read_magic()
        if magic.startswith(b"PAR1") or file.label.endswith(".parquet"):
            yield ParquetSource(file)
        elif magic.startswith(b"PK\x03\x04"):
            yield from (source for member in file.iter_zip_members() for source in self._iter_sources(member))
        elif magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield SpooledSource(file.label, self.spool, _iter_ipc_batches(file))
        elif magic.startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{file.label} is an Excel workbook. Save it as CSV.")
        elif source := self._open_text(file):
            yield source

    def _open_text(self, file: InputFile) -> Source | None:
        blocks = iter_blocks(file, self.encoding)
        first_block = next(blocks, b"")
        prefix = first_block[:4096].lstrip()
        if not prefix and not first_block.strip():
            return None
        if prefix.startswith(b"[") and prefix[1:].lstrip().startswith(b"{"):
            raise InputError(f"{file.label} is one JSON array. Write one object per line, as `jq -c '.[]'` does.")
        try:
            if prefix.startswith(b"{"):
                return JsonLinesSource(file.label, chain([first_block], blocks), self.spool)
            return DelimitedSource(file.label, chain([first_block], blocks), self.spool, self.role_names, self.decimal)
        except UnicodeError:
            raise build_encoding_error(file.label, None) from None


def _iter_ipc_batches(file: InputFile) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        if file.read_magic().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(stream)
