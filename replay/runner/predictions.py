"""Streams every arm's scores and decisions to Parquet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from replay.files import atomic_write_path, validate_output_paths
from replay.runner.plan import Plan
from replay.runner.simulation import BatchCallback
from simulator.events import Batch, ServingResult
from simulator.specs import ArmSpec

_COLUMN_TYPES = {
    "arm": pa.string(),
    "impression_id": pa.string(),
    "timestamp": pa.timestamp("us", "UTC"),
    "score": pa.float64(),
    "shown": pa.bool_(),
    "clicked": pa.bool_(),
}


class _ImpressionIdReader:
    """Reads the log's impression ids sequentially, and rewinds for each pass."""

    def __init__(self, iter_chunks: Callable[[], Iterator[pa.Array]]) -> None:
        self._iter_chunks = iter_chunks
        self._rewind()

    def _rewind(self) -> None:
        self._chunks, self._offset = self._iter_chunks(), 0
        self._buffer = pa.chunked_array([], pa.large_string())

    def read_ids(self, batch: Batch) -> pa.ChunkedArray:
        start = int(batch.row[0])
        if start < self._offset:
            self._rewind()
        while self._offset + len(self._buffer) < start + len(batch):
            skipped_count = min(start - self._offset, len(self._buffer))
            chunk = next(self._chunks).cast(pa.large_string())
            self._buffer = pa.chunked_array([*self._buffer[skipped_count:].chunks, chunk])
            self._offset += skipped_count
        return self._buffer.slice(start - self._offset, len(batch))


@contextmanager
def open_prediction_writer(path: str | PathLike[str], plan: Plan) -> Iterator[BatchCallback]:
    """Yield a callback that writes a row per arm and scored impression. `clicked` is as logged, even if not shown."""
    validate_output_paths([path], plan.log.files)
    schema = pa.schema(_COLUMN_TYPES)
    id_reader = _ImpressionIdReader(plan.log.iter_impression_ids)
    with atomic_write_path(path) as file_path, pq.ParquetWriter(file_path, schema, use_dictionary=["arm"]) as writer:

        def write_batch(spec: ArmSpec, batch: Batch, served: ServingResult) -> None:
            for arm, specs in plan.arms.items():
                if specs[0] == spec:
                    arm_names = pa.array([arm]).take(np.zeros(len(batch), np.int8))
                    ids = id_reader.read_ids(batch)
                    columns = [arm_names, ids, batch.time_us, served.score, served.shown, served.clicked]
                    writer.write_table(pa.table(columns, schema.names).cast(schema))

        yield write_batch
