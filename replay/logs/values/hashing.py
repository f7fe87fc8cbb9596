"""Hashes of each value's canonical text. Stored baselines depend on them, so they must never change: tests pin them."""

from functools import cache, lru_cache
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.logs.values.arrays import downcast_integers, get_valid_mask, to_arrow, to_numpy, view_buffer, view_strings
from simulator.events import BoolArray, HashArray, IntArray
from simulator.kernel import inline, kernel

# Case-insensitive. The first two are encoded as 0 and 1, and the others as null.
_TOKENS = ("false", "true", "", "null", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "\\n")
_PACKED_TOKENS = np.array([int.from_bytes(token.encode()) | 0x2020202020 for token in _TOKENS], np.uint64)


@cache
def compute_salt(name: str) -> np.uint64:
    return np.uint64(int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little"))


def encode_text(text: pa.Array, *, integers_only: bool = False) -> tuple[IntArray, BoolArray]:
    """Return a code for each string (its integer value, or else a hash of the text), and the validity mask.

    With `integers_only`, both arrays end before the first value that is not an integer.
    """
    codes, valid_mask = np.empty(len(text), np.int64), get_valid_mask(text)
    count = _encode_strings(*view_strings(text), integers_only, codes, valid_mask)
    return codes[:count], valid_mask[:count]


def _read_codes(array: pa.Array) -> tuple[IntArray, BoolArray]:
    """Return the code of each value of a string or integer array, and the validity mask."""
    return encode_text(array) if pa.types.is_string(array.type) else (to_numpy(array), get_valid_mask(array))


def hash_values(array: pa.Array, name: str) -> HashArray:
    """Hash an integer or string array, salted with the column `name`. Nulls hash to 0."""
    if pa.types.is_dictionary(array.type):
        if len(array.dictionary) > len(array):
            return hash_values(array.dictionary_decode(), name)
        hashes = np.append(hash_values(array.dictionary, name), np.uint64(0))
        return hashes[to_numpy(array.indices, len(array.dictionary))]
    out = np.empty(len(array), np.uint64)
    codes, valid_mask = _read_codes(array)
    _hash_codes(view_buffer(codes.astype(np.int64, copy=False).data, np.uint64), valid_mask, compute_salt(name), out)
    return out


def to_codes(array: pa.Array) -> pa.Array:
    """Convert strings or integers to the narrowest integer array that has the same hashes."""
    if pa.types.is_dictionary(array.type):
        return to_codes(array.dictionary).take(array.indices)
    codes, valid_mask = _read_codes(array)
    return to_arrow(downcast_integers(codes), valid_mask)


def _hash_range(name: str, min_code: int, max_code: int) -> HashArray:
    """Return the hashes of the integers from `min_code` to `max_code` inclusive, followed by the null hash."""
    return np.append(hash_values(to_arrow(np.arange(min_code, max_code + 1)), name), np.uint64(0))


_hash_range_cached = lru_cache(2**11)(_hash_range)


def build_hash_lookup(array: pa.Array, name: str) -> tuple[HashArray, NDArray[np.integer] | None, int]:
    """Return (hashes, codes, min_code). Row i hashes to `hashes[codes[i] - min_code]`, or `hashes[i]` without codes."""
    if pa.types.is_dictionary(array.type) and len(array.dictionary) <= len(array):
        hashes = np.append(hash_values(array.dictionary, name), np.uint64(0))
        return hashes, to_numpy(array.indices, len(array.dictionary)), 0
    if pa.types.is_integer(array.type) and len(codes := to_numpy(array)):
        min_code, max_code = int(codes.min()), int(codes.max())
        if max_code - min_code < len(array) // 2 and max_code < 2**62:
            hashes = (_hash_range_cached if max_code - min_code < 1024 else _hash_range)(name, min_code, max_code)
            return hashes, to_numpy(array, np.int64(max_code + 1)) if array.null_count else codes, min_code
    return hash_values(array, name), None, 0


def combine_hashes(columns: list[NDArray[np.generic]]) -> HashArray:
    """Return one hash per row of the numeric `columns`."""
    combined, valid_mask = np.zeros(len(columns[0]), np.uint64), np.ones(len(columns[0]), np.bool_)
    for column in columns:
        bits = combined ^ column.view(f"u{column.itemsize}")
        _hash_codes(view_buffer(bits.data, np.uint64), valid_mask, compute_salt(""), combined)
    return combined


@inline
def _mix_bits(h: np.uint64) -> np.uint64:
    h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    h = (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return h ^ (h >> np.uint64(31))


@kernel
def _hash_codes(codes: HashArray, valid_mask: BoolArray, salt: np.uint64, out: HashArray) -> None:
    for i in range(len(codes)):
        out[i] = max(_mix_bits(codes[i] + salt), np.uint64(1)) * np.uint64(valid_mask[i])


@kernel
def _encode_strings(
    offsets: NDArray[np.int32], data: NDArray[np.uint8], integers_only: bool, out: IntArray, valid_mask: BoolArray
) -> int:
    one = np.uint64(1)  # with unsigned offsets, Numba omits its negative-index check
    for i in range(len(out)):
        start, stop = np.uint64(offsets[i]), np.uint64(offsets[i + 1])
        while start < stop and data[start] <= 32:
            start += one
        while start < stop and data[stop - one] <= 32:
            stop -= one

        digits_start = start + np.uint64(start < stop and data[start] == 45)
        offset, number = digits_start, np.uint64(0)
        while offset < stop and 48 <= data[offset] <= 57:
            number = number * np.uint64(10) + np.uint64(data[offset] - 48)
            offset += one
        digit_count = offset - digits_start
        if offset + one < stop and data[offset] == 46:
            offset += one
            while offset < stop and data[offset] == 48:
                offset += one
        if (
            offset == stop
            and 0 < digit_count < 20
            and np.int64(number) >= 0
            and (digit_count == 1 or data[digits_start] != 48)
        ):
            out[i] = np.int64(number) if digits_start == start else -np.int64(number)
            continue

        h, word = stop - start, np.uint64(0)
        for byte in range(start, stop):
            if (byte - start) & np.uint64(7) == 0:
                h, word = _mix_bits(h ^ word), np.uint64(0)
            word = word << np.uint64(8) | np.uint64(data[byte])
        out[i] = np.int64(_mix_bits(h ^ word))
        token_index = -1
        if stop - start <= 5:
            for k in range(len(_PACKED_TOKENS)):
                if word | np.uint64(0x2020202020) == _PACKED_TOKENS[k]:
                    token_index = k
        if token_index >= 0:
            out[i] = token_index
            valid_mask[i] &= token_index < 2
        elif integers_only and valid_mask[i]:
            return i
    return len(out)
