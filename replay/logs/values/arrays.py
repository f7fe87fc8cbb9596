"""Arrow/NumPy conversion through buffers. pyarrow's own converters import pandas, which takes 0.4 s."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from simulator.events import BoolArray


class ValueParseError(Exception):
    """The value at `index` cannot be parsed. A caller that knows its location converts this to an `InputError`."""

    def __init__(self, index: int | np.integer, cause: str) -> None:
        self.index, self.cause = int(index), cause


def require_all(valid_mask: BoolArray, cause: str) -> None:
    if not valid_mask.all():
        raise ValueParseError(valid_mask.argmin(), cause)


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])


def view_buffer(buffer: pa.Buffer | None, dtype: Any, start: int = 0, count: int = -1) -> NDArray[Any]:
    """Return a NumPy view of `buffer`. It is always read-only, so that each kernel compiles only one signature."""
    values = np.frombuffer(buffer or b"", dtype, count, start * np.dtype(dtype).itemsize if count else 0)
    values.flags.writeable = False
    return values


def view_strings(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return the offsets and the UTF-8 bytes of a string array."""
    _, offsets, data = text.buffers()
    return view_buffer(offsets, np.int32, text.offset, len(text) + 1), view_buffer(data, np.uint8)


def _unpack_bitmap(buffer: pa.Buffer, array: pa.Array) -> BoolArray:
    byte_offset, bit_offset = divmod(array.offset, 8)
    bits = np.unpackbits(view_buffer(buffer, np.uint8)[byte_offset:], count=bit_offset + len(array), bitorder="little")
    return bits[bit_offset:].view(np.bool_)


def get_valid_mask(array: pa.Array) -> BoolArray:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _unpack_bitmap(array.buffers()[0], array)


def to_numpy(column: pa.Array | pa.ChunkedArray, fill_value: Any = None) -> NDArray[Any]:
    """Convert a numeric or boolean column. Nulls become `fill_value`, or are undefined if it is None."""
    array = combine_chunks(column)
    if pa.types.is_boolean(array.type):
        values: NDArray[Any] = _unpack_bitmap(array.buffers()[1], array)
    else:
        kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
        values = view_buffer(array.buffers()[1], f"{kind}{array.type.byte_width}", array.offset, len(array))
    return values if fill_value is None or not array.null_count else np.where(get_valid_mask(array), values, fill_value)


def to_arrow(values: NDArray[Any], valid_mask: BoolArray | None = None) -> pa.Array:
    validity = (
        None if valid_mask is None or valid_mask.all() else pa.py_buffer(np.packbits(valid_mask, bitorder="little"))
    )
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(data)])


def downcast_integers(integers: NDArray[Any]) -> NDArray[Any]:
    largest = max(int(integers.max(initial=0)), -int(integers.min(initial=0)) - 1)
    return integers.astype(np.min_scalar_type(-largest - 1), copy=False)


def to_table(**columns: NDArray[Any]) -> pa.Table:
    return pa.Table.from_arrays([to_arrow(values) for values in columns.values()], list(columns))


def to_string_array(strings: Sequence[str]) -> pa.Array:
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)


def keep_where(array: pa.Array, mask: BoolArray) -> pa.Array:
    """Return `array` with null wherever `mask` is false."""
    return array if mask.all() else array.take(to_arrow(np.arange(len(array)), mask))


def cast_strictly(array: pa.Array, data_type: pa.DataType, cause: str) -> pa.Array:
    """Cast `array` to `data_type`. On failure, bisect to raise `ValueParseError` for the first invalid value."""
    try:
        return array.cast(data_type)
    except pa.ArrowNotImplementedError:
        raise ValueParseError(get_valid_mask(array).argmax(), cause) from None
    except pa.ArrowInvalid:
        low, high = 0, len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            array[low:middle].cast(data_type)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    raise ValueParseError(low, cause)
