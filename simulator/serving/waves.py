"""The order in which ads can be decided. A decision affects only its own user's later ads."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from simulator.events import Batch, BoolArray, FloatArray, IntArray, ensure_capacity
from simulator.kernel import kernel


class Waves:
    """Splits rows into waves: the rows at each user's first timestamp, then at each user's second, and so on."""

    def __init__(self) -> None:
        self._latest_rows = np.zeros(1, np.uint32)  # each user's latest row, as an index into that row's batch

    def load_batch(self, batch: Batch) -> None:
        self._latest_rows = ensure_capacity(self._latest_rows, int(batch.user.max(initial=0)) + 1)
        self._user, self._time_us, self._key = batch.user, batch.time_us, batch.key
        self._previous, self._tied = _link_rows(self._latest_rows, batch.user.view(np.uint32), batch.time_us)
        self.has_ties = bool(self._tied.any())

    def split(self, start: int, stop: int) -> tuple[IntArray, list[int]]:
        """Return the rows from `start` to `stop` grouped by wave, and the offsets of the wave boundaries."""
        rows, bounds = _split_rows(self._previous, self._time_us, start, stop)
        return rows, bounds.tolist()

    def sort_ties(self, rows: IntArray, scores: FloatArray) -> IntArray:
        """Return `rows`, which are in log order, with a user's ads at one timestamp sorted by descending score.

        Equal scores are sorted by their random keys, because the log's order of such rows may depend on their clicks.
        """
        if not self.has_ties:
            return rows
        indices = np.flatnonzero(self._tied[rows])
        tied_rows, rows = rows[indices], rows.copy()
        rows[indices] = tied_rows[np.lexsort((self._key[tied_rows], -scores[tied_rows], self._time_us[tied_rows]))]
        return rows

    def iter_subwaves(self, wave: IntArray, scores: FloatArray) -> Iterator[IntArray]:
        """Split `wave` into each user's highest-scored ad, then each user's second highest, and so on."""
        wave = self.sort_ties(wave, scores)
        while self.has_ties and len(wave):
            first_mask = ~self._tied[wave]
            first_mask[np.unique(self._user[wave], return_index=True)[1]] = True
            yield wave[first_mask]
            wave = wave[~first_mask]
        if len(wave):
            yield wave


@kernel
def _link_rows(latest: NDArray[np.uint32], user: NDArray[np.uint32], time_us: IntArray) -> tuple[IntArray, BoolArray]:
    """Return each row's previous row of the same user in this batch (or -1), and whether it shares a timestamp."""
    previous, tied = np.empty(len(user), np.int64), np.zeros(len(user), np.bool_)
    for row in range(len(user)):
        earlier = min(latest[user[row]], np.uint32(row))
        latest[user[row]] = row
        # Comparing the users rejects an index that is left from an earlier batch.
        is_linked = (user[row] != 0) & (earlier < row) & (user[earlier] == user[row])
        previous[row] = earlier if is_linked else -1
        if is_linked & (time_us[earlier] == time_us[row]):
            tied[earlier] = tied[row] = True
    return previous, tied


@kernel
def _split_rows(previous: IntArray, time_us: IntArray, start: int, stop: int) -> tuple[IntArray, IntArray]:
    depths, bounds = np.empty(stop - start, np.int64), np.zeros(stop - start + 2, np.int64)
    wave_count = 0
    for row in range(start, stop):
        earlier = previous[row]
        depth = depths[earlier - start] + (time_us[earlier] < time_us[row]) if earlier >= start else 0
        depths[row - start] = depth
        bounds[depth + 2] += 1
        wave_count = max(wave_count, depth + 1)
    for depth in range(2, wave_count + 1):
        bounds[depth] += bounds[depth - 1]
    rows = np.empty(stop - start, np.int64)
    for row in range(start, stop):
        rows[bounds[depths[row - start] + 1]] = row
        bounds[depths[row - start] + 1] += 1
    return rows, bounds[: wave_count + 1]
