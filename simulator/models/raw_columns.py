"""Encodes Arrow columns as a fixed-width matrix, which the joiner's kernels and the offline log can copy by row."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.events import Batch
from simulator.models.contract import RawCells

# As a float64, this bit pattern is the smallest negative subnormal. The minimum int64 would collide with -0.0.
_NULL_CELL = np.iinfo(np.int64).min + 1


class RawColumnCodec:
    """A lossless codec. A cell holds the 64 bits of a number or a time, or the dictionary index of a string or list."""

    def __init__(self, column_names: tuple[str, ...]) -> None:
        self._types: dict[str, pa.DataType] = dict.fromkeys(column_names)
        self._indices: dict[str, dict[Hashable, int]] = {name: {} for name in column_names}
        self._dictionaries: dict[str, list[Any]] = {name: [] for name in column_names}

    def encode_batch(self, batch: Batch) -> RawCells:
        cells = np.empty((len(batch), len(self._types)), np.int64)
        for index, name in enumerate(self._types):
            column = batch.get_column(name)
            self._types[name] = column.type
            if pa.types.is_primitive(column.type):
                cells[:, index] = pc.fill_null(column.view(pa.int64()), _NULL_CELL)
            else:
                cells[:, index] = [self._intern_value(name, value) for value in column.to_pylist()]
        return cells

    def _intern_value(self, name: str, value: Any) -> int:
        dictionary = self._dictionaries[name]
        key = tuple(value) if isinstance(value, list) else value
        index = self._indices[name].setdefault(key, len(dictionary))
        if index == len(dictionary):
            dictionary.append(value)
        return index

    def decode_cells(self, cells: RawCells) -> dict[str, pa.Array]:
        columns = {}
        for (name, data_type), column in zip(self._types.items(), cells.T, strict=True):
            if pa.types.is_primitive(data_type):
                columns[name] = pa.array(column, mask=column == _NULL_CELL).view(data_type)
            else:
                columns[name] = pa.array(map(self._dictionaries[name].__getitem__, column.tolist()), data_type)
        return columns
