"""Assigns dense ids to users and category values in order of first appearance, so that state can be in arrays."""

from dataclasses import dataclass

import numpy as np

from simulator.events import Batch, HashArray, Impressions, Int32Array, IntArray, RecordArray, ensure_capacity
from simulator.kernel import inline, kernel

# Beyond this many category values, new ones share overflow ids: a column of request ids must not exhaust memory.
MAX_VALUES = 2**23
_OVERFLOW_IDS = 2**20
MAX_USERS = 2**31 - 2 * _OVERFLOW_IDS
_BLOCK_CELLS = 2**14
_MAX_SPARSE_SLOTS = 2**20  # a smaller table grows by 4x, and a larger one by 2x
_ENTRY = np.dtype([("hash", np.uint64), ("id", np.int32)])


@dataclass
class CodedColumns:
    """Dictionary-encoded columns: each code is an index into `hashes`, so a repeated value is hashed only once."""

    codes: Int32Array  # (columns, rows)
    _hashes: list[HashArray]
    _hash_count: int
    user_column: int = -1  # if not -1, the column whose codes are user ids, which saves a second hash lookup

    @classmethod
    def allocate(cls, row_count: int, column_count: int) -> CodedColumns:
        return cls(np.empty((column_count, row_count), np.int32), [np.zeros(0, np.uint64)], 0)

    @classmethod
    def from_hashes(cls, hashes: HashArray) -> CodedColumns:
        """Create from a (rows, columns) array with one hash per cell."""
        return cls(np.arange(hashes.size, dtype=np.int32).reshape(hashes.shape[::-1]), [hashes.T.ravel()], hashes.size)

    def fill_column(
        self, column: int, start: int, hashes: HashArray, codes: np.ndarray | None = None, min_code: int = 0
    ) -> None:
        """Fill `column` from the row `start` with `hashes[codes - min_code]`, or with `hashes` if `codes` is None."""
        codes = np.arange(len(hashes), dtype=np.int32) if codes is None else codes
        offset = np.array(self._hash_count - min_code).astype(np.int32)  # 32-bit sums wrap around to the correct index
        np.add(codes, offset, out=self.codes[column, start : start + len(codes)], dtype=np.int32, casting="unsafe")
        self._hashes.append(hashes)
        self._hash_count += len(hashes)

    @property
    def hashes(self) -> HashArray:
        return np.concatenate(self._hashes)

    def to_hashes(self) -> HashArray:
        """Return a (rows, columns) array with one hash per cell."""
        return self.hashes[self.codes].T


class Vocabulary:
    """An open-addressing table from hash to id."""

    def __init__(self, max_id: int) -> None:
        self._max_id = max_id
        self._table = np.zeros(2**14, _ENTRY)
        self._counts = np.zeros(2, np.int64)  # ids assigned, and entries in the table
        self._user_ids = np.ones(1, np.int32)  # by user: 1 + the user's id as a category value, or 0

    def __len__(self) -> int:
        return int(self._counts[0])

    def get_hash(self, value_id: int) -> HashArray:
        return self._table["hash"][self._table["id"] == value_id][:1]

    def assign_ids(self, values: HashArray | CodedColumns) -> Int32Array:
        """Return a (rows, columns) array of ids. They are assigned row by row, so chunk boundaries have no effect."""
        values = values if isinstance(values, CodedColumns) else CodedColumns.from_hashes(values)
        hashes, ids = values.hashes, np.empty(values.codes.shape[::-1], np.int32)
        hash_ids = np.empty(len(hashes), np.int32)
        entry_count = min(self._counts[1] + _look_up_ids(self._table, hashes, hash_ids), self._max_id)
        while 3 * entry_count > 2 * len(self._table):
            # The earliest values are the most frequent, so inserting them first gives them the shortest probes.
            entries = self._table[self._table["hash"] != 0]
            entries = entries[entries["id"].argsort()]
            self._table = np.zeros(len(self._table) * (4 if len(self._table) < _MAX_SPARSE_SLOTS else 2), _ENTRY)
            _insert_entries(self._table, entries)
        if values.user_column >= 0:
            self._user_ids = ensure_capacity(self._user_ids, values.codes[values.user_column].max() + 1)
        users = values.user_column, self._user_ids
        _assign_ids(self._table, self._counts, self._max_id, values.codes, hashes, hash_ids, *users, ids)
        return ids


class Encoder:
    """Converts a log's chunks, in order, into batches."""

    def __init__(self) -> None:
        self._users = Vocabulary(MAX_USERS)
        self._values = Vocabulary(MAX_VALUES)
        self._row_count = 0

    def encode(self, chunk: Impressions, values: CodedColumns | None = None) -> Batch:
        """If `values` is given, it replaces `chunk.categories`."""
        first_row, self._row_count = self._row_count, self._row_count + len(chunk)
        users = self._users.assign_ids(chunk.user[:, None]).ravel()
        if values and values.user_column >= 0:
            values.codes[values.user_column] = users
        return Batch(
            row=np.arange(first_row, self._row_count),
            time_us=chunk.time_us,
            key=chunk.key,
            user=users,
            cluster=np.where(chunk.user != 0, chunk.user, chunk.key),
            clicked=chunk.clicked,
            delay_us=chunk.delay_us,
            ad_type=chunk.ad_type,
            dwell_us=chunk.dwell_us,
            value=chunk.value,
            ids=self._values.assign_ids(values or chunk.categories),
            numeric=np.ascontiguousarray(chunk.numeric),
        )


@inline
def _find_slot(table: RecordArray, value: np.uint64) -> np.uint64:
    """Return the slot that holds the hash `value`, or the empty slot where it belongs."""
    mask = np.uint64(len(table) - 1)
    slot = value & mask
    while table[slot].hash != value and table[slot].hash != 0:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _insert_entries(table: RecordArray, entries: RecordArray) -> None:
    for entry in entries:
        table[_find_slot(table, entry.hash)] = entry


@kernel
def _look_up_ids(table: RecordArray, hashes: HashArray, hash_ids: Int32Array) -> int:
    """Write the id of each hash to `hash_ids`, or -1 on a miss. Return the miss count.

    Most values are in their first slot or the next. Probing only those, with no branch, lets cache misses overlap.
    """
    mask, miss_count = np.uint64(len(table) - 1), 0
    for index in range(len(hashes)):
        slot = hashes[index] & mask
        entry = table[(slot + np.uint64((table[slot].hash != hashes[index]) & (table[slot].hash != 0))) & mask]
        is_miss = entry.hash != hashes[index]
        hash_ids[index] = entry.id | -np.int32(is_miss)
        miss_count += is_miss
    return miss_count


@kernel
def _assign_ids(
    table: RecordArray,
    counts: IntArray,
    max_id: int,
    codes: Int32Array,
    hashes: HashArray,
    hash_ids: Int32Array,
    user_column: int,
    user_ids: Int32Array,
    out: Int32Array,
) -> None:
    column_count, row_count = codes.shape
    block_rows = max(_BLOCK_CELLS // max(column_count, 1), 64)
    for start in range(0, row_count, block_rows):
        # Nearly every value already has an id, so first fill a cache-sized block of rows without branching.
        block, sign_bits = out[start : start + block_rows], np.zeros(block_rows, np.int32)
        for column in range(column_count):
            block_codes = codes[column, start : start + block_rows]
            lookup, bias = (user_ids, 1) if column == user_column else (hash_ids, 0)
            for row in range(len(block_codes)):
                block[row, column] = value_id = np.int32(lookup[np.uint32(block_codes[row])] - bias)
                sign_bits[row] |= value_id
        for row in range(len(block)):
            for column in range(column_count if sign_bits[row] < 0 else 0):
                if block[row, column] >= 0:
                    continue
                code = codes[column, start + row]
                if column == user_column:
                    if not user_ids[code]:
                        new_id = counts[0] + 1 if counts[0] < max_id else max_id + 1 + code % _OVERFLOW_IDS
                        user_ids[code] = 1 + new_id
                        counts[0] += counts[0] < max_id
                    block[row, column] = user_ids[code] - 1
                    continue
                value = hashes[code]
                entry = table[_find_slot(table, value)]
                if value and not entry.hash and counts[0] < max_id:
                    counts += 1
                    entry.hash, entry.id = value, counts[0]
                overflow_id = max_id + 1 + np.int64(value >> np.uint64(32)) % _OVERFLOW_IDS
                block[row, column] = hash_ids[code] = entry.id if entry.hash == value else overflow_id
