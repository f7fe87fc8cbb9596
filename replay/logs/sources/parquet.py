"""Parquet files. Each pass reads the file again, and only the columns that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
lazy import pyarrow.parquet as pq

from replay.logs.sources.files import READ_ERRORS, InputFile
from replay.logs.sources.source import BATCH_ROWS, Source, normalize_column_names, normalize_table


class ParquetSource(Source):
    def __init__(self, file: InputFile) -> None:
        self.label, self._file, self.is_portable = file.label, file, isinstance(file.content, Path)
        with self._open_file() as parquet_file:
            schema, self.footer = parquet_file.schema_arrow, parquet_file.metadata
        self.metadata = schema.metadata or {}
        fields = [(leaf, field.name) for field in schema for leaf in _list_leaf_fields(field)]
        names = normalize_column_names(self.label, [leaf.name for leaf, _ in fields])
        self.types = {name: leaf.type for name, (leaf, _) in zip(names, fields, strict=True) if name}
        self._parents = {name: parent for name, (_, parent) in zip(names, fields, strict=True)}

    @contextmanager
    def _open_file(self, **options: object) -> Iterator[pq.ParquetFile]:
        options |= {"pre_buffer": False, "buffer_size": 2**18, "page_checksum_verification": True}
        with self._file.open((*READ_ERRORS, UnicodeDecodeError)) as stream, pq.ParquetFile(stream, **options) as file:
            yield file

    def _list_dictionary_columns(self) -> list[str]:
        """Return the low-cardinality string columns, which are faster to read and hash as dictionary arrays."""
        group = self.footer.row_group(0)
        return [
            column.path_in_schema
            for column in map(group.column, range(group.num_columns))
            if column.physical_type == "BYTE_ARRAY"
            and "." not in column.path_in_schema
            and column.total_uncompressed_size < 2.5 * group.num_rows
        ]

    def iter_tables(self, names: list[str]) -> Iterator[pa.Table]:
        if not self.footer.num_rows:
            return
        parents = list(dict.fromkeys(self._parents[name] for name in names or list(self.types)[:1]))
        batch_size = min(BATCH_ROWS, 2**23 // len(parents))
        with self._open_file(metadata=self.footer, read_dictionary=self._list_dictionary_columns()) as file:
            for batch in file.iter_batches(batch_size, columns=parents):
                yield normalize_table(self.label, pa.Table.from_batches([batch]))


def _list_leaf_fields(field: pa.Field) -> list[pa.Field]:
    if not pa.types.is_struct(field.type):
        return [field]
    return [leaf for child in field.flatten() for leaf in _list_leaf_fields(child)]
