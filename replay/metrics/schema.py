"""The result records of arms and comparisons. Every change is relative: 0.05 is +5%."""

from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from replay import formats
from replay.notes import format_note

MIN_CLICKS = 100
Volume = Literal["equal", "corrected", "different"]
Change = Literal["ctr_lift", "clicks_change", "revenue_change", "ne_change"]


class NullReason(StrEnum):
    """The values of `why_null`."""

    NOTHING_SCORED = "no impression was scored"
    NOTHING_SHOWN = "no ad was shown"
    NO_CLICK_SHOWN = "no shown ad was clicked"
    NO_CLICK = "no scored impression was clicked"
    ONLY_CLICKS = "every scored impression was clicked"
    NO_USERS = "no scored impression has a user"
    NO_VALUES = "the log has no value column"
    NO_REVENUE = "an arm earned nothing"
    DIFFERENT_PRICING = "one arm is paid for clicks, and the other for showing ads"
    NONPOSITIVE_BASELINE = "the baseline's figure is not above 0"
    NO_EXPOSURE_CHANGE = "no click came from a user who had been spared an ignored ad"
    USERS_REACTED = "these users really reacted, so their fatigue is already counted"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Estimate(_Record):
    """A value and its 95% interval. The bounds are null if there are too few users, or too few with clicks."""

    value: float
    low: float | None
    high: float | None

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero, or else 0."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)

    def excludes(self, value: float) -> bool:
        """Whether `value` lies outside the interval. False if there is no interval."""
        return self.low is not None and self.high is not None and not self.low <= value <= self.high

    def scale(self, factor: float) -> Estimate:
        """Multiply by `factor`. A negative factor swaps the bounds."""
        value, *bounds = (bound and bound * factor for bound in (self.value, self.low, self.high))
        low, high = bounds[::-1] if factor < 0 else bounds
        return Estimate(value=value, low=low, high=high)


class IgnoredLevel(_Record):
    """The opportunities at which the user had ignored this many ads in the session, under this arm."""

    ignored: int  # the level's minimum
    label: str  # such as "3", "10-13" or "100+"
    opportunities: int
    shown: int
    clicks: int
    show_rate: float
    ctr: float | None


class ReliabilityPoint(_Record):
    """About one decile of the opportunities, by score."""

    opportunities: int
    predicted: float
    observed: float


class DelayPoint(_Record):
    seconds: float
    share: float  # of the arm's clicks, with a delay of at most `seconds`


class ArmMetrics(_Record):
    """With several seeds, each metric is their mean, and counts are rounded."""

    opportunities: int
    shown: int
    clicks: int
    ctr: float | None
    log_loss: float | None
    ne: float | None
    rig: float | None
    auc: float | None
    calibration: float | None
    show_rate: float | None
    revenue: float | None
    revenue_per_day: float | None = None
    users_shown_none: float | None  # a share of the users with a scored opportunity
    by_ignored: list[IgnoredLevel]
    reliability: list[ReliabilityPoint]
    delay_curve: list[DelayPoint]
    why_null: dict[str, str]  # the reason for each metric above that is null


class FatigueBound(_Record):
    ctr_lift: Estimate
    clicks_change: Estimate
    revenue_change: Estimate | None = None


class FatigueRange(_Record):
    """The changes under the two extreme explanations of why CTR falls as ads are ignored."""

    users_differ: FatigueBound  # no fatigue, so withholding an ad changes no other outcome: plain replay
    users_tire: FatigueBound  # the entire fall is fatigue, so a user who is shown fewer ads clicks more


class Comparison(_Record):
    arm: str
    against: str
    ctr_lift: Estimate | None
    clicks_change: Estimate | None
    ne_change: Estimate | None
    auc_change: Estimate | None
    rig_change: Estimate | None
    calibration_change: Estimate | None
    revenue_change: Estimate | None
    # How much more the remaining ads must earn to pay for those withheld. With no value column, every click (or
    # under cpm every ad) is worth the same. Negative where the arm already earns more.
    break_even: Estimate | None
    revenue_per_day: Estimate | None = None  # the change as an amount, in the log's currency
    # The revenue that an ad in each withheld slot needs to offset the loss: as an amount, and as a share of the
    # baseline's mean per ad. Null unless the arm shows fewer ads. Filling every slot leaves exposure unchanged, so
    # these two are never corrected for fatigue.
    replacement_value: Estimate | None = None
    replacement_share: Estimate | None = None
    # For each change, the total users that a live 50/50 test over the scored span needs for 80% power.
    test_users: dict[str, int] = {}
    fatigue_corrected: bool = False  # applies to CTR, clicks and revenue; see also `uncorrected`
    fatigue: FatigueRange | None  # null if neither arm reduced any user's exposure, or if simulated users reacted
    shown_change: float | None  # as counted, before any correction
    # corrected: two paced arms differed slightly, so CTR, clicks and revenue are adjusted to equal volume.
    volume: Volume
    too_few_clicks: bool  # either arm has fewer than MIN_CLICKS, so the intervals support no conclusion
    fewest_clicks: int | None = None  # of the two arms
    same_impressions: bool = True  # whether both arms were scored on the same impressions
    notes: list[str] = []  # sentences to display with the lift
    why_null: dict[str, str]

    @property
    def uncorrected(self) -> FatigueBound | None:
        """The changes in plain replay, if either arm reduced a user's exposure."""
        return self.fatigue.users_differ if self.fatigue else None

    def model_post_init(self, _context: Any, /) -> None:
        """Fill in `notes`, unless they were loaded from a stored comparison."""
        if "notes" in self.model_fields_set:
            return
        if self.too_few_clicks:
            self.notes.append(format_note("too_few_clicks", click_count=self.fewest_clicks, min_clicks=MIN_CLICKS))
        else:
            self.notes.extend(self.list_caveats())
        if self.volume == "different":
            self.notes.append(format_note("different_volumes", shown_change=formats.format_change(self.shown_change)))

    def list_caveats(self) -> list[str]:
        """Return the notes on the limits of the estimates."""
        caveats = []
        if any(estimate and estimate.low is None for estimate in (self.ctr_lift, self.ne_change)):
            caveats.append(format_note("no_interval"))
        if not self.same_impressions:
            caveats.append(format_note("different_impressions"))
        return caveats

    def get_sign(self, change_key: str) -> int:
        """1 or -1 if the change is significant, both as corrected for fatigue and in plain replay, or else 0."""
        estimate: Estimate | None = getattr(self, change_key)
        plain = getattr(self.uncorrected, change_key, None)
        return estimate.sign if estimate and estimate.sign == (plain or estimate).sign else 0


class SegmentArm(_Record):
    shown: int
    clicks: int
    ctr: float | None
    revenue: float | None
    ne: float | None
    calibration: float | None


class SegmentComparison(_Record):
    """The intervals are unadjusted. The two lists are adjusted for all of the run's tests, by Holm's method."""

    arm: str
    against: str
    ctr_lift: Estimate | None
    clicks_change: Estimate | None
    revenue_change: Estimate | None
    ne_change: Estimate | None
    shown_change: float | None
    too_few_clicks: bool
    significant: list[Change]  # the changes that differ from zero
    stands_out: list[Change]  # the changes that differ from that in the rest of the traffic


class Segment(_Record):
    """The scored impressions with one value in a column. A column's segments partition the traffic."""

    column: str
    value: str | None
    kind: Literal["value", "missing", "other"]  # other: the rare values, combined
    opportunities: int
    arms: dict[str, SegmentArm]
    comparisons: list[SegmentComparison]


class TimelinePoint(_Record):
    """One arm over one time span. Spans with no opportunity are omitted."""

    arm: str
    time: str  # the span's start, in ISO 8601
    opportunities: int
    shown: int
    clicks: int
    predicted_clicks: float  # the sum of the scores of every opportunity
    ctr: float | None
    show_rate: float | None
    log_loss: float | None
    ne: float | None
    calibration: float | None


class TrueComparison(_Record):
    """The change in true click probability over the shown ads, with the estimate from replay."""

    arm: str
    against: str
    ctr_lift: float | None
    clicks_change: float | None
    revenue_change: float | None = None
    replayed: Comparison  # from the log that the same world writes when every ad is shown


class Truth(_Record):
    """The ground truth, which only a simulation has."""

    world: dict[str, Any]
    comparisons: list[TrueComparison]


class Prediction(_Record):
    """A relative change from the control of an A/B test, as replay predicts it."""

    predicted: Estimate | None
    difference: Estimate | None  # predicted minus observed
    agrees: bool | None  # whether the interval of `difference` contains zero; null if the data is insufficient


class Agreement(Prediction):
    observed: Estimate | None
    plain: Prediction | None  # without the correction for fatigue, where there is one


FatigueLimitation = Literal["no_users", "coarse_times", "short_sessions", "few_clicks", "even_pace"]


class FatiguePoint(BaseModel, frozen=True):
    """The n-th ad of a session relative to the first."""

    ad: int
    raw: float  # the change in CTR, as counted
    measured: Estimate  # the causal effect of the earlier ads, from zero exposure and at the mean gap between ads


class Fatigue(BaseModel, frozen=True):
    curve: list[FatiguePoint]  # for the positions that enough sessions reach
    half_life_seconds: Estimate | None  # of recovery; null unless fatigue is significant
    clicks_compared: int  # the clicks that the fit uses
    limit: FatigueLimitation | None  # why the estimate is imprecise, if it is
    sampled_share: float  # of the users

    @property
    def reference_point(self) -> FatiguePoint | None:
        """The tenth ad, or the last point of a shorter curve."""
        return next((point for point in reversed(self.curve) if 1 < point.ad <= 10), None)
