"""`--sql`: a DuckDB query over the log. It receives Arrow tables, because its CSV reader can drop rows silently."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from replay.logs.columns.layout import list_columns
from replay.logs.sources.delimited import DelimitedSource
from replay.logs.sources.source import BATCH_ROWS, RawBatch, Source, Spool, SpooledSource
from replay.logs.values.profile import ColumnProfile
from simulator.errors import InputError

_DUCKDB_CONFIG = {"memory_limit": "1GB", "autoinstall_known_extensions": False, "allow_community_extensions": False}


def run_query(sources: Sequence[Source], sql: str | os.PathLike[str], spool: Spool) -> Source:
    try:
        import duckdb
    except ImportError:
        raise InputError("--sql needs DuckDB. Install it with: pip install 'adreplay[sql]'") from None
    query = _read_query(os.fspath(sql))
    try:
        with (
            TemporaryDirectory(prefix="adreplay-") as directory,
            duckdb.connect(config=_DUCKDB_CONFIG | {"temp_directory": directory}) as database,  # type: ignore[arg-type]
        ):
            database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            if [statement.type for statement in database.extract_statements(query)] != [duckdb.StatementType.SELECT]:
                raise InputError("--sql takes one SELECT over the table log, as in: SELECT * FROM log WHERE slot = 1")
            # Materialize a table: a query may scan it more than once, which a stream does not allow.
            for index, table in enumerate(_iter_typed_tables(sources)):
                relation = database.from_arrow(table)
                (relation.insert_into if index else relation.create)("log")
            result = pa.RecordBatchReader.from_stream(database.sql(query))
            return SpooledSource("the result of --sql", spool, _iter_result_batches(result))
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        column_list = ", ".join(list_columns(sources)[:100])
        raise InputError(f"--sql failed: {error}\nColumns of the table log: {column_list}.") from None


def _read_query(sql: str) -> str:
    try:
        return Path(sql).expanduser().read_text("utf-8-sig") if sql.lower().endswith(".sql") else sql
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the query in {sql}: {error}") from None


def _iter_result_batches(result: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    yield pa.RecordBatch.from_pylist([], result.schema)  # so that a result with no rows still has its columns
    yield from (batch.slice(start, BATCH_ROWS) for batch in result for start in range(0, len(batch), BATCH_ROWS))


def _iter_typed_tables(sources: Sequence[Source]) -> Iterator[pa.Table]:
    """Yield all rows with one type per column. A string column that contains only numbers becomes numeric."""
    names = list_columns(sources)
    profiles = {name: ColumnProfile(is_verbatim=True) for name in names}
    schemas: dict[str, list[pa.Schema]] = {}

    def iter_batches() -> Iterator[RawBatch]:
        return (batch for source in sources for batch in source.iter_batches(names))

    for batch in iter_batches():
        for name, array in batch.columns.items():
            if pa.types.is_nested(array.type) or pa.types.is_temporal(array.type) or array.type == pa.bool_():
                schemas.setdefault(name, []).append(pa.schema({name: array.type}))
            elif profiles[name].needs_scan(array.type):
                batch.convert_column(name, profiles[name].update)
    types = {name: pa.unify_schemas(schemas[name], promote_options="permissive").types[0] for name in schemas}
    for batch in iter_batches():
        columns = {
            name: array.cast(types[name]) if name in types else batch.convert_column(name, profiles[name].convert)
            for name, array in batch.columns.items()
        }
        yield pa.table(columns if isinstance(sources[0], DelimitedSource) else _nest_columns(columns))


def _nest_columns(columns: dict[str, Any]) -> dict[str, pa.Array]:
    """Rebuild struct columns from dotted names: `device.os` becomes a field of `device`, as in the input file."""
    nested: dict[str, Any] = {}
    for name, array in columns.items():
        parent, dot, child = name.partition(".")
        if dot and parent not in columns:
            nested.setdefault(parent, {})[child] = array
        else:
            nested[name] = array
    for name, fields in nested.items():
        if isinstance(fields, dict):
            fields = _nest_columns(fields)
            nested[name] = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return nested
