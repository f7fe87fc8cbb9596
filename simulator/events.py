"""The simulator's input and output types: time-ordered chunks of rows, stored by column."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
HashArray = NDArray[np.uint64]
Int32Array = NDArray[np.int32]
RecordArray = NDArray[np.void]


@dataclass(frozen=True)
class Schema:
    """The names of the feature columns. A list-valued feature fills several category columns of one name."""

    categories: tuple[str, ...]
    numeric: tuple[str, ...]
    has_dwell: bool = False
    has_value: bool = False
    value_known_before: bool = True  # if not, the value is revenue that follows a click, and no policy may see it
    has_anonymous: bool = False  # whether the log mixes rows with and without a user
    user_count: int = 0  # if known, so that per-user state can be allocated once


def ensure_capacity(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return `array` if it has at least `row_count` rows, or else a longer copy padded with zeros."""
    if len(array) >= row_count:
        return array
    resized = np.zeros((max(row_count, len(array) * 9 // 8), *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized


def _take_rows(array: Any, index: NDArray[Any]) -> Any:
    return array.take(index, axis=0) if isinstance(array, np.ndarray) else array.take(index)


def _concat_arrays(arrays: list[Any]) -> Any:
    return np.concatenate(arrays) if isinstance(arrays[0], np.ndarray) else pa.concat_tables(arrays)


class Columns:
    """A dataclass of arrays with one entry for each row."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: slice | IntArray | BoolArray) -> Self:
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        if isinstance(rows, slice):
            return type(self)(**{name: array[rows] for name, array in arrays.items()})
        index = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return type(self)(**{name: _take_rows(array, index) for name, array in arrays.items()})

    @classmethod
    def concat(cls, tables: list[Self]) -> Self:
        names = (field.name for field in fields(cls) if getattr(tables[0], field.name) is not None)  # type: ignore[arg-type]
        return cls(**{name: _concat_arrays([getattr(table, name) for table in tables]) for name in names})


@dataclass(frozen=True)
class Impressions(Columns):
    """Opportunities sorted by time, id and content. No chunk splits a timestamp. A hash of 0 means missing."""

    time_us: IntArray
    key: HashArray  # the hash of the impression id, which seeds its random draws
    user: HashArray
    clicked: BoolArray  # whether the ad is clicked if shown
    delay_us: IntArray  # from impression to click, never negative; read only where there is a click
    ad_type: HashArray
    dwell_us: IntArray  # -1 where unknown
    value: FloatArray  # 0 where unknown
    # (rows, Schema.categories), in Fortran order. Each hash is salted with its column's name.
    categories: HashArray
    # (rows, Schema.numeric); NaN where missing, never infinite.
    numeric: NDArray[np.float32]


@dataclass(frozen=True)
class Batch(Columns):
    """Impressions whose users and category values are numbered from 1 in order of first appearance; 0 is missing."""

    row: IntArray  # the row index in the log
    time_us: IntArray
    key: HashArray
    user: Int32Array
    cluster: HashArray  # the user's hash, or the impression's where there is no user
    clicked: BoolArray
    delay_us: IntArray
    ad_type: HashArray
    dwell_us: IntArray
    value: FloatArray
    ids: Int32Array  # (rows, Schema.categories)
    numeric: NDArray[np.float32]
    raw: pa.Table | None = None  # the original values of the requested log columns
    # Set only in the batch of one model, by `ModelInputs`. `Features` describes them.
    raw_cells: NDArray[np.int64] | None = None
    fixed_score: FloatArray | None = None
    session: Int32Array | None = None  # from `SessionTracker`, for the session gap of the batch's consumer

    def get_sessions(self) -> Int32Array:
        assert self.session is not None, "the runner assigns sessions for each session gap that is read"
        return self.session

    def get_column(self, name: str) -> pa.Array:
        assert self.raw is not None, "the runner requests the log columns that its arms read"
        return self.raw[name].combine_chunks()


class ServingResult(NamedTuple):
    """One arm's scores and decisions for each row of a batch."""

    score: FloatArray
    shown: BoolArray
    clicked: BoolArray  # the true outcome had the ad been shown, whether or not it was
    near_threshold: BoolArray  # whether the ad ranked near the pacer's threshold


class UserModel(Protocol):
    """Simulated users whose clicks depend on what one arm shows them. They replace the log's fixed outcomes.

    Every row's `delay_us` and `dwell_us` must be the values that would apply if it were clicked.
    """

    def simulate_clicks(self, batch: Batch, rows: IntArray, shown: BoolArray) -> BoolArray:
        """Return whether each of `rows` is clicked if shown. `shown` is aligned with `rows`.

        Every row of the log, including the warm-up, is passed once. One user's rows are passed in time order, and
        those with equal timestamps in the same call.
        """
        ...
