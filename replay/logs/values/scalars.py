"""Converts columns of any Arrow type to strings, integers, floats and labels."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.values.arrays import (
    ValueParseError,
    cast_strictly,
    get_valid_mask,
    keep_where,
    require_all,
    to_arrow,
    to_numpy,
    to_string_array,
    view_strings,
)
from replay.logs.values.hashing import encode_text
from simulator.events import BoolArray, FloatArray, IntArray

# No leading zeros and no bare exponent, since 007 and 12e45 are ids.
_NUMBER_PATTERN = r"(?i)^[-+]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]\d+)?|\d\.\d+e\d+|inf|infinity)$"
_LABEL_VALUES = {"1": 1, "yes": 1, "y": 1, "t": 1, "0": 0, "no": 0, "n": 0, "f": 0, "-1": -1, "true": 1, "false": 0}


def match_regex(text: pa.Array, pattern: str) -> BoolArray:
    """Return a mask of the values that match `pattern`. Nulls count as matches."""
    return to_numpy(pc.match_substring_regex(text, pattern), True)


def matches_all(array: pa.Array, pattern: str) -> bool:
    """Return whether every trimmed, non-null value matches `pattern`. A sample is tested first, to fail fast."""
    return all(match_regex(to_trimmed_strings(values), pattern).all() for values in (array[:32], array))


def to_strings(array: pa.Array) -> pa.Array:
    """Convert `array` to strings without trimming. A float column of integral values is formatted as integers."""
    if pa.types.is_floating(array.type) and (integers := try_parse_integers(array)) is not None:
        array = integers
    elif pa.types.is_decimal(array.type):
        return pc.replace_substring_regex(array.cast(pa.string()), r"^0E-\d+$", "0")
    elif isinstance(array.type, pa.BaseExtensionType) or pa.types.is_fixed_size_binary(array.type):
        return pa.array([None if value is None else str(value) for value in array.to_pylist()], pa.string())
    return cast_strictly(array, pa.string(), "is not a scalar number or UTF-8 text. Convert it with --sql.")


def to_trimmed_strings(array: pa.Array) -> pa.Array:
    """Convert `array` to strings without surrounding whitespace. Null tokens such as NA become null."""
    text = to_strings(array)
    return pc.ascii_trim_whitespace(keep_where(text, encode_text(text)[1]))


def is_numeric_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def fits_int64(data_type: pa.DataType) -> bool:
    return bool((pa.types.is_integer(data_type) and data_type != pa.uint64()) or data_type in (pa.bool_(), pa.null()))


def try_parse_floats(array: pa.Array) -> FloatArray | None:
    """Return the values as floats, or None if any value is not a number."""
    if is_numeric_type(array.type):
        return parse_floats(array)
    text = to_strings(array)
    if (values := _try_cast_floats(text)) is not None and not _may_be_ids(text):
        return values
    return parse_floats(text) if matches_all(text, _NUMBER_PATTERN) else None


def _try_cast_floats(text: pa.Array) -> FloatArray | None:
    try:
        text[:64].cast(pa.float64())  # a failing cast is slow, so try a sample first
        return to_numpy(text.cast(pa.float64()), np.nan)
    except pa.ArrowInvalid:
        return None


def _may_be_ids(text: pa.Array) -> bool:
    """Return whether numeric `text` has a letter or a leading zero. Much faster than matching `_NUMBER_PATTERN`."""
    bounds, chars = view_strings(text)
    starts = bounds[:-1][np.diff(bounds) > 1]
    starts = starts + (chars[starts] < ord("."))  # skip the sign
    after_zeros = chars.take(starts[chars[starts] == ord("0")] + 1, mode="clip")
    return bool((chars[bounds[0] : bounds[-1]] > ord("9")).any() or (after_zeros > ord(".")).any())


def try_parse_integers(array: pa.Array) -> pa.Array | None:
    """Return `array` as int64, or None if the conversion would be lossy."""
    if fits_int64(array.type):
        return array.cast(pa.int64())
    if not pa.types.is_floating(array.type):
        codes, valid_mask = encode_text(to_strings(array), integers_only=True)
        if len(codes) == len(array):
            return to_arrow(codes, valid_mask)
    if (values := try_parse_floats(array)) is None:
        return None
    valid_mask = ~np.isnan(values)
    values = np.where(valid_mask, values, 0)
    if (np.abs(values) > 2**53).any() or (values != np.rint(values)).any():
        return None
    return to_arrow(values.astype(np.int64), valid_mask)


def parse_floats(array: pa.Array) -> FloatArray:
    """Return `array` as float64, with NaN for nulls. Raise `ValueParseError` for a value that is not a number."""
    if pa.types.is_string(array.type) and (values := _try_cast_floats(array)) is not None:
        return values
    if not is_numeric_type(array.type) and not fits_int64(array.type):
        array = cast_strictly(to_trimmed_strings(array), pa.float64(), "is not a number.")
    return to_numpy(array.cast(pa.float64(), safe=False), np.nan)


def validate_id_precision(array: pa.Array) -> None:
    """Reject ids that were rounded by a conversion to float, since distinct ids would collide."""
    cause = "is an id that has lost digits to floating point. Export the column again as text."
    if pa.types.is_floating(array.type):
        require_all(~(np.abs(parse_floats(array)) > (2**53 if array.type == pa.float64() else 2**24)), cause)
    elif pa.types.is_string(array.type) and to_numpy(pc.match_substring(array[:1024], "+"), False).any():
        require_all(~(match_regex(array, r"^\s*\d[.,]\d+[eE]\+(1[1-9]|[2-9]\d)\s*$") & get_valid_mask(array)), cause)


def map_values(array: pa.Array, mapping: Mapping[str, int], missing: int, other: int) -> IntArray:
    """Look up each value in `mapping`, ignoring case. Nulls map to `missing`, and unknown values to `other`."""
    has_integers = fits_int64(array.type) and array.null_count < len(array)
    encoded = pc.dictionary_encode(array if has_integers else to_strings(array))
    tokens = to_trimmed_strings(encoded.dictionary)
    normalized = pc.replace_substring_regex(pc.ascii_lower(tokens), r"^(-?\d+)[.,]0+$", r"\1")
    indices = to_numpy(pc.index_in(normalized, to_string_array(list(mapping))), len(mapping))
    indices = np.append(np.where(get_valid_mask(tokens), indices, len(mapping) + 1), len(mapping) + 1)
    return np.array([*mapping.values(), other, missing])[indices][to_numpy(encoded.indices, len(tokens))]


def parse_labels(array: pa.Array, *, optional: bool) -> IntArray:
    """Return 1 for a click, 0 for no click, and -1 for a null label, which is valid only if `optional`."""
    values = map_values(array, _LABEL_VALUES, missing=2, other=3)
    require_all(values < (3 if optional else 2), "is not a label. Use 1 and 0 (or -1), true and false, or yes and no.")
    if (values == 0).any() and (values == -1).any():
        raise ValueParseError(values.argmin(), "is a third label. Use either -1 or 0 for no click, not both.")
    return np.where(values == 2, -1, values == 1)
