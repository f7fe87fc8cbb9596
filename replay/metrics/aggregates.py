"""The sums from which every metric of one arm is computed. Their size is independent of the log's length."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simulator.durations import HOUR, MINUTE, SECOND
from simulator.events import FloatArray, HashArray, IntArray

# The columns of a table of sums. SHOWN, CLICKS, REVENUE and REACHED cover shown ads, and the others all opportunities.
# USERS and REACHED count each user once, and only in `by_bucket`. An anonymous impression counts as one user.
ROWS, SHOWN, CLICKS, REVENUE, REACHED, USERS, LABELS, SCORE, LOSS = range(9)
BUCKET_COUNT = 1024  # of hashed users
GROUP_COUNT = 128  # of buckets, for sums that need a table per group: bucket b is in group b % GROUP_COUNT
LEVELS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 14, 20, 30, 50, 100)  # the minimum number of ignored ads in each level
DELAYS_US = np.array(
    [
        *(count * SECOND // 10 for count in (0, 1, 2, 5)),
        *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 3, 5, 10, 15, 20, 30, 45)),
        *(count * HOUR for count in (1, 2, 3, 6, 12, 24, 48, 7 * 24, 30 * 24)),
    ]
)


def compute_buckets(cluster: HashArray) -> IntArray:
    return (cluster * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(54)).view(np.int64)


@dataclass(eq=False, repr=False)
class MetricAggregates:
    """The sums of one arm and seed. Fields are arrays and scalars, so that they can be saved without pickle."""

    pricing: str
    has_value: bool
    day_count: float  # the duration of the scored impressions
    user_count: int  # with a scored opportunity
    reached_user_count: int  # who were shown an ad

    by_bucket: FloatArray
    marginal_sums: FloatArray  # ROWS to REVENUE, if every ad near the pacer's threshold were shown
    fatigue_adjustment: FloatArray  # by bucket, the CLICKS and REVENUE that the fatigue correction adds

    start_us: int  # of the first span
    span_us: int
    by_span: FloatArray
    by_level: IntArray  # ROWS to CLICKS
    by_delay: IntArray  # clicks, by the first of DELAYS_US that is at least their delay
    by_score: FloatArray  # in fine bins: unclicked rows, clicked rows, and the sum of scores
    # By group, unclicked and clicked rows, each split between the two knots adjacent to its score (linear binning).
    # Coarse bins would add noise to the difference between two similar models.
    by_knot: NDArray[np.uint32]
    by_logged_level: IntArray  # by group, unclicked and clicked rows at each level in the log
    click_transitions: NDArray[np.int32]  # by group, shown clicks by their level in the log and under the arm

    # For each segment: (column, kind, value), then its `by_bucket`, `marginal_sums` and `fatigue_adjustment`.
    segment_labels: NDArray[np.str_]
    by_segment: FloatArray
    segment_marginal_sums: FloatArray
    segment_adjustments: FloatArray

    def get_sums(self, segment: int | None) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return `by_bucket`, `marginal_sums` and `fatigue_adjustment` for `segment`, or for all traffic if None."""
        if segment is None:
            return self.by_bucket, self.marginal_sums, self.fatigue_adjustment
        return self.by_segment[segment], self.segment_marginal_sums[segment], self.segment_adjustments[segment]


type PerSeed = list[MetricAggregates]  # the runs of one arm, one for each seed
