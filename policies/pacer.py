"""A feedback controller that holds an arm's show rate at a target, using only past decisions."""

import math
from array import array

import numpy as np
from numpy.typing import NDArray

from policies.contract import FloatArray

TIE_BITS = 20
_PRIORITY_MASK = np.int64(-1 << TIE_BITS)

# Ads between threshold updates: few at first, to converge quickly, and many on a long log, as each update takes time.
_FIRST_PERIOD, _PERIOD, _LONG_PERIOD = 8, 256, 1024
_WINDOW = 1024  # the threshold is a quantile of this many recent ranks
_REPAY_PERIODS = 4  # repaying a shortfall faster would destabilize the threshold, and replace good ads with bad ones
_TOLERANCE_ADS, _TOLERANCE_SHARE = 20, 0.0002  # a shortfall of the larger of these doubles the gain
_MAX_GAIN = 4
_INTEGRAL_RATE = 0.05
_MARGIN = 0.05  # the share of ads on either side of the threshold that count as near it


class Pacer:
    """An ad is shown if it is explored or its rank reaches `threshold`, which is valid for `remaining_count` ads."""

    def __init__(self, keep: float, explore: float) -> None:
        self._keep, self._explore = keep, explore
        self.threshold = -math.inf
        self.remaining_count = _FIRST_PERIOD if keep < 1 else 2**62
        self._margin_bounds = (math.inf, math.inf)
        self._integral = 0.0
        self._ranks = np.empty(16 * _WINDOW)
        self._rank_count = self._period_count = self._ad_count = self._shown_count = 0
        self._past_thresholds, self._past_counts = array("d"), array("q")

    @staticmethod
    def compute_ranks(priority: FloatArray, tiebreak: NDArray[np.int64]) -> FloatArray:
        """Return `priority` with its low `TIE_BITS` bits replaced by `tiebreak`, so a threshold can split ties."""
        bits = np.add(priority, 0.0, dtype=np.float64).view(np.int64)  # adding makes a copy, and turns -0.0 into 0.0
        bits &= _PRIORITY_MASK
        bits |= tiebreak
        return bits.view(np.float64)

    def prime(self, ranks: FloatArray) -> None:
        """Set the first threshold from earlier `ranks`. Otherwise the first period shows every ad, repaid later."""
        if self._keep < 1 and len(ranks):
            self._update_threshold(ranks[-_WINDOW:], self._keep)

    def record(self, ranks: FloatArray, shown: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Record the next decisions, in log order. Return the mask of the ads that ranked near the threshold."""
        count = len(ranks)
        low, high = self._margin_bounds
        near_threshold = (ranks >= low) & (ranks <= high)
        if self._keep < 1:
            if self._rank_count + count > len(self._ranks):
                recent = self._get_recent_ranks()
                self._ranks = np.concatenate([recent, np.empty(count + 16 * _WINDOW)])
                self._rank_count = len(recent)
            self._ranks[self._rank_count : self._rank_count + count] = ranks
            self._rank_count += count
            self._period_count += count
            self._shown_count += int(np.count_nonzero(shown))
            self.remaining_count -= count
            if self.remaining_count <= 0:
                self._end_period()
        return near_threshold

    def compute_median_threshold(self) -> float | None:
        """Return the median threshold over the second half of the ads, or None if it is unknown or infinite."""
        if not self._past_counts:
            return None
        weights = np.diff(np.maximum(self._past_counts, self._ad_count // 2), prepend=self._ad_count // 2)
        order = np.argsort(self._past_thresholds)
        median_index = order[np.cumsum(weights[order]).searchsorted(weights.sum() / 2)]
        threshold = self.compute_ranks(np.array([self._past_thresholds[median_index]]), np.zeros(1, np.int64)).item()
        return threshold if math.isfinite(threshold) else None

    def _get_recent_ranks(self) -> FloatArray:
        return self._ranks[max(0, self._rank_count - max(_WINDOW, self._period_count)) : self._rank_count]

    def _end_period(self) -> None:
        self._ad_count += self._period_count
        self._past_thresholds.append(self.threshold)
        self._past_counts.append(self._ad_count)
        shortfall = self._keep * self._ad_count - self._shown_count
        gain = 1 + abs(shortfall) / max(_TOLERANCE_ADS, _TOLERANCE_SHARE * self._ad_count)
        overshoot = -self.remaining_count
        period = max(min(self._ad_count / 32, _PERIOD), min(self._ad_count / 512, _LONG_PERIOD))
        self.remaining_count = max(_FIRST_PERIOD, int(period / min(gain, _MAX_GAIN)))
        # With coarse timestamps, the next period will overshoot `remaining_count` as the last one did.
        repayment = shortfall / max(_REPAY_PERIODS * self.remaining_count, 1.25 * (self.remaining_count + overshoot))
        # Withholding changes later priorities, which biases their past quantile. The integral term corrects the bias.
        self._integral = min(max(self._integral + _INTEGRAL_RATE * repayment, -self._keep), 1 - self._keep)
        self._update_threshold(self._get_recent_ranks(), self._keep + self._integral + repayment)
        self._period_count = 0

    def _update_threshold(self, ranks: FloatArray, show_rate: float) -> None:
        ranks = ranks.copy()
        ranks.sort()
        count = len(ranks)
        # A new rank falls below the k-th lowest of n with probability k / (n + 1).
        index = round((1 - show_rate) / (1 - self._explore) * (count + 1)) - 1
        self.threshold = -math.inf if index < 0 else math.inf if index >= count else ranks.item(index)
        index = min(max(index, 0), count - 1)
        radius = max(min(int(_MARGIN * count), index, count - 1 - index), count // 100)
        self._margin_bounds = (ranks.item(max(index - radius, 0)), ranks.item(min(index + radius, count - 1)))
