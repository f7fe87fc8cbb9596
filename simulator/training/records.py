"""Counters and event times of an arm's joiner, guard and trainer."""

from dataclasses import dataclass, field

import numpy as np

from simulator.durations import NEVER
from simulator.events import IntArray
from simulator.faults.injection import Episodes
from simulator.kernel import kernel
from simulator.training.guard import Trip
from simulator.training.joiner import LabelBatch


class FaultImpact:
    """Counts the wrong labels of impressions whose window overlaps one of a fault's `episodes`."""

    def __init__(self, episodes: Episodes, window_us: int) -> None:
        self.episodes, self._window_us = episodes, window_us
        self.wrong_label_count = self.learned_count = 0
        # For each episode, when the joiner emitted its first and its last wrong label.
        self.first_us = np.full(len(episodes.starts_us), NEVER)
        self.last_us = -self.first_us

    def _match_episodes(self, batch: LabelBatch) -> tuple[IntArray, IntArray]:
        """Return the episode index and the emit time of each wrong label that overlaps an episode."""
        shown_us = batch.shown_us[batch.wrong_mask]
        indices = self.episodes.find_first_overlap(shown_us, shown_us + self._window_us)
        return indices[indices >= 0], batch.emitted_us[batch.wrong_mask][indices >= 0]

    def count_emitted(self, batch: LabelBatch) -> None:
        if np.count_nonzero(batch.wrong_mask):
            indices, emitted_us = self._match_episodes(batch)
            self.wrong_label_count += len(indices)
            np.minimum.at(self.first_us, indices, emitted_us)
            np.maximum.at(self.last_us, indices, emitted_us)

    def count_learned(self, batch: LabelBatch) -> None:
        if np.count_nonzero(batch.wrong_mask):
            self.learned_count += len(self._match_episodes(batch)[0])


@dataclass
class TrainingRecords:
    joined: int = 0
    late: int = 0
    lost: int = 0
    peak_size: int = 0
    sent_label_count: int = 0  # sent to the trainer, after sampling
    discarded: int = 0
    served_label_count: int = 0
    total_label_age_ms: int = 0  # summed over the served labels
    publishes: int = 0
    retrains_us: list[int] = field(default_factory=list)  # when each went live
    rows_trained: int = 0
    trips: list[Trip] = field(default_factory=list)
    impacts: list[FaultImpact] = field(default_factory=list)

    def count_learned(self, batch: LabelBatch, now_us: int) -> None:
        """Record that the serving model learned `batch` at `now_us`."""
        self.sent_label_count += len(batch.rows)
        self.served_label_count += len(batch.rows)
        self.total_label_age_ms += _sum_ages_ms(batch.shown_us, now_us)
        for impact in self.impacts:
            impact.count_learned(batch)


@kernel
def _sum_ages_ms(shown_us: IntArray, now_us: int) -> int:
    total = 0
    for time_us in shown_us:
        total += (now_us - time_us) // 1000
    return total
