"""Every metric, declared once: its label, unit, direction, formula, comparison key and gate tolerance.

A formula takes sums along the last axis. Where the metric is undefined, its result is not finite.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from replay.metrics.aggregates import CLICKS, LABELS, LOSS, REACHED, REVENUE, ROWS, SCORE, SHOWN, USERS
from replay.metrics.schema import Estimate
from simulator.events import FloatArray

type Formula = Callable[[FloatArray], FloatArray]
type Unit = Literal["number", "share", "count", "money", "seconds"]


@dataclass(frozen=True)
class Metric:
    name: str  # the key in a result and in a baseline
    label: str  # the spelling inside a sentence
    unit: Unit  # selects the number format
    better: Literal["higher", "lower", "nearer 1"] | None = None
    formula: Formula | None = None  # a count or an amount is per opportunity, so that arms are comparable
    _: KW_ONLY
    live_formula: Formula | None = None  # what a live test compares, over all users with an opportunity
    group: Literal["delivery", "model"] | None = None  # measured on the shown ads, or on the scores
    display_rank: int = 0  # sorts `group` in sentences and tables; ties keep the order of declaration
    tolerance: float | str | None = None  # the gate's default: a number is absolute, and "1%" is relative
    description: str = ""

    @property
    def change_key(self) -> str:
        """The field of `Comparison` that holds the relative change, for a metric that has one."""
        return "ctr_lift" if self.name == "ctr" else f"{self.name}_change"

    def compute(self, sums: FloatArray) -> FloatArray:
        if self.formula is None:
            raise TypeError(f"Metric {self.name!r} has no formula, so it cannot be computed from sums.")
        return self.formula(sums)

    def get_change(self, record: object) -> Estimate | None:
        """Return this metric's change in `record`, such as a `Comparison`. None if `record` is None or lacks it."""
        return getattr(record, self.change_key, None)

    def compute_regression(self, baseline: float, value: float) -> float:
        """Return how much worse `value` is than `baseline`. An improvement is negative."""
        if self.better == "nearer 1":
            return abs(value - 1) - abs(baseline - 1)
        return value - baseline if self.better == "lower" else baseline - value


def _make_ratio(numerator_column: int, denominator_column: int) -> Formula:
    return lambda sums: sums[..., numerator_column] / sums[..., denominator_column]


def _compute_ne(sums: FloatArray) -> FloatArray:
    rate = sums[..., LABELS] / sums[..., ROWS]
    return sums[..., LOSS] / sums[..., ROWS] / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate))


def _compute_rig(sums: FloatArray) -> FloatArray:
    return 1 - _compute_ne(sums)


def compute_auc(counts: NDArray[Any]) -> FloatArray:
    """`counts` holds the unclicked and the clicked rows at each score, ascending. A tie counts half."""
    unclicked, clicked = counts[..., 0, :], counts[..., 1, :]
    unclicked_below = np.cumsum(unclicked, axis=-1) - unclicked / 2
    return (clicked * unclicked_below).sum(axis=-1) / (clicked.sum(axis=-1) * unclicked.sum(axis=-1))


# In the order of the gate's checks.
_DECLARATIONS = (
    Metric(
        "ne",
        "NE",
        "number",
        "lower",
        _compute_ne,
        live_formula=_compute_ne,
        group="model",
        tolerance="0.2%",
        description="The model's error. Lower is better.",
    ),
    Metric(
        "auc",
        "AUC",
        "number",
        "higher",
        group="model",
        tolerance="0.5%",
        description="How well the model ranks. Higher is better.",
    ),
    Metric("rig", "RIG", "number", "higher", _compute_rig, group="model", description="Higher is better."),
    Metric("calibration", "calibration", "number", "nearer 1", _make_ratio(SCORE, LABELS), tolerance=0.02),
    Metric(
        "ctr",
        "CTR",
        "share",
        "higher",
        _make_ratio(CLICKS, SHOWN),
        live_formula=_make_ratio(CLICKS, SHOWN),
        group="delivery",
        tolerance="1%",
        description="Clicks for each ad shown.",
    ),
    Metric(
        "clicks",
        "clicks",
        "count",
        "higher",
        _make_ratio(CLICKS, ROWS),
        live_formula=_make_ratio(CLICKS, USERS),
        group="delivery",
        display_rank=2,
        tolerance="1%",
        description="All the clicks on the ads shown.",
    ),
    Metric(
        "revenue",
        "revenue",
        "money",
        "higher",
        _make_ratio(REVENUE, ROWS),
        live_formula=_make_ratio(REVENUE, USERS),
        group="delivery",
        display_rank=1,
        tolerance="2%",
        description="What the ads shown earn.",
    ),
    Metric("coverage", "coverage", "share", "higher", tolerance=0.01),
    Metric("discarded_share", "discarded", "share", "lower", tolerance=0.005),
    Metric("label_age_seconds", "label age", "seconds", "lower", tolerance="25%"),
    Metric("log_loss", "log loss", "number", "lower", _make_ratio(LOSS, ROWS)),
    Metric("show_rate", "ads shown", "share", None, _make_ratio(SHOWN, ROWS)),
    Metric("revenue_per_day", "revenue a day", "money", "higher"),
    Metric("ads_per_user", "ads per user", "count", None, _make_ratio(SHOWN, REACHED)),
    Metric("clicks_per_user", "clicks per user", "count", "higher", _make_ratio(CLICKS, REACHED)),
    Metric("revenue_per_user", "revenue per user", "money", "higher", _make_ratio(REVENUE, REACHED)),
)
METRICS = {metric.name: metric for metric in _DECLARATIONS}

_BY_DISPLAY_RANK = sorted(_DECLARATIONS, key=lambda metric: metric.display_rank)
DELIVERY_METRICS = [metric for metric in _BY_DISPLAY_RANK if metric.group == "delivery"]
MODEL_METRICS = [metric for metric in _BY_DISPLAY_RANK if metric.group == "model"]
GATE_METRICS = {metric.name: metric for metric in _DECLARATIONS if metric.tolerance is not None}
# Reported under their own name for any table of sums: an arm, a segment or a time span. In the order of `why_null`.
RATE_METRICS = [METRICS[name] for name in ("ctr", "show_rate", "log_loss", "ne", "calibration", "rig")]
# Tested for significance in each segment, and sized for a live test. Delivery metrics come first.
TESTED_METRICS = sorted(
    (metric for metric in _DECLARATIONS if metric.live_formula), key=lambda metric: metric.group != "delivery"
)


def compute_rates(sums: FloatArray) -> dict[str, float | None]:
    """Evaluate `RATE_METRICS` on one row of sums. A record ignores the keys for which it has no field."""
    return {metric.name: to_finite(metric.compute(sums)) for metric in RATE_METRICS}


def compute_relative_change(treatment: FloatArray, baseline: FloatArray) -> FloatArray:
    # Rounding removes the last bits of the volume correction, so that identical arms differ by exactly 0.
    return np.where(baseline > 0, treatment / baseline - 1, np.nan).round(14) + 0.0


def to_finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
