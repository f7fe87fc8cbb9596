"""JSON Lines files: one object per line."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from replay.logs.sources.source import Spool, flatten_structs, normalize_column_names, normalize_table
from replay.logs.sources.text import ParsedBlock, TextSource
from replay.logs.values.arrays import ValueParseError, to_numpy


class JsonLinesSource(TextSource):
    is_sparse = True

    def __init__(self, label: str, blocks: Iterable[bytes], spool: Spool) -> None:
        super().__init__(label, spool)
        self._load_blocks(blocks)
        normalize_column_names(self.label, list(self.types))  # enforces MAX_COLUMNS across all blocks

    def _parse_block(self, block: bytes) -> ParsedBlock:
        table = _parse_with_arrow(block)
        if table is None:
            table = _parse_as_strings(block)
        line_count, row_lines = block.count(b"\n") + (not block.endswith(b"\n")), None
        if line_count != len(table):
            row_lines = np.flatnonzero([bool(line.strip()) for line in block.splitlines()])
        return ParsedBlock(normalize_table(self.label, table), line_count, row_lines)


def _parse_with_arrow(block: bytes) -> pa.Table | None:
    """Return None if Arrow fails or may alter values: it rounds large integers and converts strings to timestamps."""
    try:
        first_record = json.loads(block[: block.find(b"\n") + 1 or None])
        schema = pa.schema([(name, pa.string()) for name, value in first_record.items() if isinstance(value, str)])
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )
        table.validate(full=True)
    except ValueError, AttributeError, RecursionError:
        return None
    table = flatten_structs(table)
    for column in table.columns:
        is_rounded = column.type == pa.float64() and (np.abs(to_numpy(column, 0)) >= 2**53).any()
        if is_rounded or "timestamp" in str(column.type):
            return None
    return table


def _parse_as_strings(block: bytes) -> pa.Table:
    """Parse `block` with the standard library, keeping every value as a string."""
    records = []
    for index, line in enumerate(block.splitlines()):
        if text := line.decode().strip():
            try:
                records.append(dict(_iter_fields(json.loads(text, parse_int=str, parse_float=str, parse_constant=str))))
            except (ValueError, AttributeError, RecursionError) as error:
                cause = getattr(error, "msg", "Not an object")
                raise ValueParseError(index, f"not a complete JSON object ({cause}). Write one per line.") from None
    names = list(dict.fromkeys(name for record in records for name in record))
    normalize_column_names("A JSON Lines file", names)
    return pa.table({name: pa.array([record.get(name) for record in records], pa.string()) for name in names})


def _iter_fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _iter_fields(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
