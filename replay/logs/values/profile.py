"""Infers a column's kind from all of its values, independently of the file format and the storage type."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.values.arrays import ValueParseError, get_valid_mask, require_all, to_arrow, to_numpy, to_string_array
from replay.logs.values.hashing import hash_values
from replay.logs.values.scalars import (
    fits_int64,
    is_numeric_type,
    match_regex,
    matches_all,
    parse_floats,
    to_strings,
    to_trimmed_strings,
    try_parse_floats,
    try_parse_integers,
)
from simulator.events import HashArray

MAX_LIST_LENGTH = 64
ColumnKind = Literal["whole", "text", "numeric", "list"]
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())


@dataclass
class ColumnProfile:
    """What the values scanned so far imply about a column. Updates are monotonic, so threads may share a profile."""

    declared_kind: ColumnKind | None = None
    is_id: bool = False  # an id is never numeric or a list
    is_verbatim: bool = False  # preserve values exactly, instead of converting them to model inputs
    all_integers: bool = True
    has_text: bool = False
    has_fractions: bool = False
    has_text_among_numbers: bool = False
    has_integers: bool = False
    has_null_tokens: bool = False  # whether some batch contained only tokens such as NA
    _list_lengths: set[int] = field(default_factory=lambda: {1})

    @property
    def width(self) -> int:
        """The number of categorical columns that this column expands to."""
        return max(self._list_lengths)

    @property
    def kind(self) -> ColumnKind:
        if self.declared_kind:
            return self.declared_kind
        if self.is_verbatim and self.all_integers and self.has_null_tokens and not self.has_integers:
            return "text"  # such as a region column in which every row is NA
        if self.has_fractions and not self.has_text:
            return "numeric"
        return "whole" if self.all_integers else "text"

    def needs_scan(self, data_type: pa.DataType | None) -> bool:
        """Return whether values of `data_type` (None if unknown) could still change the kind or fail validation."""
        if self.is_verbatim and self.all_integers and not self.has_integers:
            return True
        accepts_floats = self.declared_kind or self.has_fractions
        if data_type is not None and (fits_int64(data_type) or (is_numeric_type(data_type) and accepts_floats)):
            return False
        return self.declared_kind is not None or not self.has_text

    def update(self, array: pa.Array) -> None:
        if not (self.declared_kind or self.is_id or self.has_fractions) and _contains_lists(array):
            self.declared_kind = "list"
        if self.declared_kind == "list":
            lengths = to_numpy(pc.list_value_length(_parse_lists(array)), 0)
            require_all(lengths <= MAX_LIST_LENGTH, f"has more than the limit of {MAX_LIST_LENGTH} values.")
            self._list_lengths.add(int(lengths.max(initial=0)))
        elif self.declared_kind:
            parse_floats(array)
        elif self.all_integers and (integers := try_parse_integers(array)) is not None:
            if integers.null_count < len(array):
                self.has_integers = True
            elif array.null_count < len(array) and not is_numeric_type(array.type):
                self.has_null_tokens = True
        else:
            self.all_integers = False
            if self.is_id or (values := try_parse_floats(array)) is None:
                self.has_text = True
                self.has_text_among_numbers |= not self.is_id and _is_mostly_numeric(array)
            elif not self.has_fractions and (values != np.rint(values))[np.isfinite(values)].any():
                self.has_fractions = True

    def convert(self, array: pa.Array) -> pa.Array:
        """Convert `array` to the type of `kind`. Strings may stay dictionary-encoded, and feature integers narrow."""
        if self.kind == "list":
            return _parse_lists(array)
        if self.kind == "text":
            return array if array.type == _DICTIONARY_TYPE and not self.is_verbatim else to_strings(array)
        if self.kind == "whole":
            if pa.types.is_signed_integer(array.type) and not (self.is_verbatim or self.is_id):
                return array
            if (integers := try_parse_integers(array)) is None:
                raise ValueParseError(0, "has changed since the log was first read.")
            return integers
        values, max_float = parse_floats(array), np.finfo(np.float32).max
        if self.is_verbatim:
            return to_arrow(values, ~np.isnan(values))
        # Canonicalize NaN, and add 0 to turn -0 into 0, so that equal values have equal bit patterns.
        values = np.where(np.isfinite(values), values.clip(-max_float, max_float), np.nan)
        return to_arrow(values.astype(np.float32) + 0)


def _is_mostly_numeric(array: pa.Array) -> bool:
    text = to_trimmed_strings(array[:1024]).drop_null()
    number_count = match_regex(text, r"^-?\d+(\.\d+)?$").sum()
    return bool(number_count > 0.9 * len(text) and match_regex(text, r"^-?\d+\.\d*[1-9]").any())


def _contains_lists(array: pa.Array) -> bool:
    if pa.types.is_nested(array.type):
        return hasattr(array.type, "value_type") or pa.types.is_map(array.type)
    if is_numeric_type(array.type) or fits_int64(array.type):
        return False
    return matches_all(array, r"(?s)^\[.*\]$") and to_trimmed_strings(array).null_count < len(array)


def _parse_lists(array: pa.Array) -> pa.Array:
    """Convert lists, or strings such as `3,7`, `a|b` or `['a', 'b']`, to string lists. Maps give `key=value` items."""
    if pa.types.is_map(array.type):
        entries = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
        lengths, pairs = to_numpy(pc.list_value_length(entries), 0), map(to_strings, entries.flatten().flatten())
        values = pc.binary_join_element_wise(*pairs, to_string_array(["="])[0])
    elif pa.types.is_nested(array.type):
        lengths = to_numpy(pc.list_value_length(array), 0)
        try:
            values = to_strings(array.flatten())
        except ValueParseError:
            raise ValueParseError(lengths.argmax(), "contains nested records. Extract fields with --sql.") from None
    else:
        text = pc.ascii_trim(to_trimmed_strings(array), "[]{}")
        needs_regex = to_numpy(pc.match_substring_regex(text, "[;|']"), False).any()
        lists = pc.split_pattern_regex(text, r"[,;|]|' '") if needs_regex else pc.split_pattern(text, ",")
        lengths = to_numpy(pc.list_value_length(lists), 0) * get_valid_mask(lists)
        values = pc.ascii_trim(lists.flatten(), " '\"")
    return pa.ListArray.from_arrays(to_arrow(np.append(0, lengths.cumsum()).astype(np.int32)), values)


def hash_lists(lists: pa.Array, name: str, width: int) -> HashArray:
    """Return a (rows, `width`) array of each list's distinct hashes in descending order, padded with zeros."""
    lengths = to_numpy(pc.list_value_length(lists), 0)
    hashes = np.zeros((len(lists), width), np.uint64)
    hashes[np.arange(width) < lengths[:, None]] = hash_values(lists.flatten(), name)
    hashes.sort()
    hashes[:, 1:][hashes[:, 1:] == hashes[:, :-1]] = 0
    hashes.sort()
    return hashes[:, ::-1]
