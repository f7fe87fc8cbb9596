"""Assigns each row to a session: a run of one user's rows, shown or not, with no interval above the session gap."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from simulator.events import Batch, Int32Array, IntArray, ensure_capacity
from simulator.kernel import kernel

type SessionsByGap = dict[int, Int32Array]


class SessionTracker:
    """Numbers each user's sessions from 1, for each of `gaps_us`. All anonymous rows count as user 0."""

    def __init__(self, gaps_us: Iterable[int]) -> None:
        self._gaps_us = np.array(sorted(set(gaps_us)), np.int64)
        self._last_seen_us = np.zeros(1, np.int64)
        self._session_counts = np.zeros((1, len(self._gaps_us)), np.int32)

    def assign_sessions(self, batch: Batch) -> SessionsByGap:
        """Return the `Batch.session` column for each gap. Pass every batch of the log once, in order."""
        if not len(self._gaps_us):
            return {}
        user_count = int(batch.user.max(initial=0)) + 1
        self._last_seen_us = ensure_capacity(self._last_seen_us, user_count)
        self._session_counts = ensure_capacity(self._session_counts, user_count)
        user = batch.user.view(np.uint32)
        sessions = _assign_sessions(self._last_seen_us, self._session_counts, self._gaps_us, user, batch.time_us)
        return dict(zip(self._gaps_us.tolist(), sessions, strict=True))


@kernel
def _assign_sessions(
    last_seen_us: IntArray, session_counts: Int32Array, gaps_us: IntArray, user: NDArray[np.uint32], time_us: IntArray
) -> Int32Array:
    sessions = np.empty((len(gaps_us), len(user)), np.int32)
    for row in range(len(user)):
        idle_us = time_us[row] - last_seen_us[user[row]]
        last_seen_us[user[row]] = time_us[row]
        for gap_index in range(len(gaps_us)):
            session = session_counts[user[row], gap_index]
            session += (session == 0) | (idle_us > gaps_us[gap_index])
            sessions[gap_index, row] = session_counts[user[row], gap_index] = session
    return sessions
