"""The decisions on a run: whether an arm is worth a live test, and whether a fault did harm. See docs/glossary.md."""

from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple

from pydantic import BaseModel

from replay.metrics.registry import METRICS, Metric
from replay.metrics.schema import Comparison, Estimate
from replay.results import arms
lazy from replay.results.run import Incident, RunResult

type Status = Literal["pass", "fail", "inconclusive"]

# A relative gain whose whole interval lies below this is not worth a test.
MIN_GAINS = {"ne": 0.001, "ctr": 0.005}
_STATUS_ORDER = ("pass", "inconclusive", "fail")


class Reason(StrEnum):
    """The rule that determined a decision's status."""

    SIGNIFICANT_GAIN = auto()
    SIGNIFICANT_LOSS = auto()
    NEGLIGIBLE_GAIN = auto()
    NOT_SIGNIFICANT = auto()
    BETTER_RANKING = auto()
    REVENUE_MAY_FALL = auto()
    DEPENDS_ON_FATIGUE = auto()
    GAIN_WITH_FEWER_ADS = auto()
    BETTER_THAN_RANDOM = auto()
    WORSE_THAN_RANDOM = auto()
    SIMILAR_TO_RANDOM = auto()
    UNEQUAL_VOLUME = auto()
    IDENTICAL_ARMS = auto()
    TOO_FEW_CLICKS = auto()
    UNDEFINED_METRIC = auto()


class Decision(BaseModel, frozen=True, defer_build=True):
    """Whether `arm` is worth a live test against the arm `against`."""

    arm: str
    against: str
    status: Status
    reason: Reason
    metric: str | None = None  # the name in `METRICS` that `reason` refers to
    step: tuple[str, str] | None = None  # the (arm, against) that was judged, if only an ablation's last step
    trades_revenue: bool = False  # the volumes differ, and `arm` does not earn significantly more


class _Outcome(NamedTuple):
    status: Status
    reason: Reason
    metric: str | None = None


def decide_arms(result: RunResult) -> list[Decision]:
    """Return a decision for each headline comparison, the most promising first."""

    def get_sort_key(decision: Decision) -> tuple[bool, int, float]:
        comparison = arms.get_comparison(result, decision.arm, decision.against)
        return comparison.too_few_clicks, _STATUS_ORDER.index(decision.status), -_get_gain(result, comparison)

    return sorted((_decide_arm(result, headline) for headline in arms.select_headlines(result)), key=get_sort_key)


def select_reportable(result: RunResult) -> list[tuple[Decision, Comparison]]:
    """Return the decisions whose two arms have enough clicks, the most promising first, each with its comparison."""
    decisions = [result.decision, *result.other_decisions] if result.decision else []
    pairs = [(decision, arms.get_comparison(result, decision.arm, decision.against)) for decision in decisions]
    return [(decision, comparison) for decision, comparison in pairs if not comparison.too_few_clicks]


def get_step(result: RunResult, decision: Decision) -> Comparison:
    """Return the comparison that determined `decision.status`."""
    arm, against = decision.step or (decision.arm, decision.against)
    return arms.get_comparison(result, arm, against)


def select_cost_metric(*records: object) -> Literal["revenue", "clicks"]:
    """Return revenue if any of `records` has a change in revenue, and otherwise clicks."""
    return "revenue" if any(map(METRICS["revenue"].get_change, records)) else "clicks"


def select_objective(comparison: Comparison) -> Metric:
    return METRICS[select_cost_metric(comparison)]


def earns_more(comparison: Comparison | None) -> bool:
    """Whether the gain in revenue is significant, or that in clicks if the revenue cannot be compared."""
    return comparison is not None and comparison.get_sign(select_objective(comparison).change_key) > 0


def _get_gain(result: RunResult, comparison: Comparison) -> float:
    metric = METRICS["ne"] if arms.compares_models(result, comparison) else select_objective(comparison)
    change = metric.get_change(comparison)
    return -metric.compute_regression(0, change.value) if change else 0


def _decide_arm(result: RunResult, headline: Comparison) -> Decision:
    if headline.too_few_clicks:
        return Decision(arm=headline.arm, against=headline.against, status="inconclusive", reason=Reason.TOO_FEW_CLICKS)
    # An ablation tests its last step.
    steps = arms.select_steps(result) if arms.is_ablation(result) else []
    step = steps[-1] if steps else headline
    return Decision(
        arm=headline.arm,
        against=headline.against,
        **_judge_step(result, step)._asdict(),
        step=None if step is headline else (step.arm, step.against),
        trades_revenue=headline.volume == "different" and not earns_more(headline),
    )


def _judge_step(result: RunResult, step: Comparison) -> _Outcome:
    if not arms.find_differences(result, step):
        return _Outcome("fail", Reason.IDENTICAL_ARMS)
    if step.too_few_clicks:
        return _Outcome("inconclusive", Reason.TOO_FEW_CLICKS)
    if arms.compares_models(result, step):
        return _judge_models(step)
    if step.volume == "different":
        return _judge_unequal_volume(step, baseline_withholds=arms.get_withheld_share(result, step.against) != 0)
    return _judge_equal_volume(step)


def _judge_models(step: Comparison) -> _Outcome:
    if not step.ne_change:
        return _Outcome("inconclusive", Reason.UNDEFINED_METRIC, "ne")
    if step.get_sign("ne_change") < 0:
        return _Outcome("pass", Reason.SIGNIFICANT_GAIN, "ne")
    if step.get_sign("auc_change") > 0:
        return _Outcome("pass", Reason.BETTER_RANKING, "auc")
    if step.get_sign("ne_change") > 0:
        return _Outcome("fail", Reason.SIGNIFICANT_LOSS, "ne")
    if step.ne_change.low is not None and step.ne_change.low > -MIN_GAINS["ne"]:
        return _Outcome("fail", Reason.NEGLIGIBLE_GAIN, "ne")
    return _Outcome("inconclusive", Reason.NOT_SIGNIFICANT, "ne")


def _judge_equal_volume(step: Comparison) -> _Outcome:
    """A significant change in revenue decides. Without one, CTR does."""
    ctr, revenue = step.ctr_lift, step.revenue_change
    if not ctr:
        return _Outcome("inconclusive", Reason.UNDEFINED_METRIC, "ctr")
    metric = METRICS["revenue" if step.get_sign("revenue_change") else "ctr"]
    sign = step.get_sign(metric.change_key)
    if sign < 0:
        return _Outcome("fail", Reason.SIGNIFICANT_LOSS, metric.name)
    if sign > 0 and revenue and revenue.value < 0:
        return _Outcome("inconclusive", Reason.REVENUE_MAY_FALL, "revenue")
    if sign > 0:
        return _Outcome("pass", Reason.SIGNIFICANT_GAIN, metric.name)
    changes = [ctr, revenue] if revenue else [ctr]
    if all(change.high is not None and change.high < MIN_GAINS["ctr"] for change in changes):
        return _Outcome("fail", Reason.NEGLIGIBLE_GAIN, "ctr")
    if any(change.sign for change in changes):
        return _Outcome("inconclusive", Reason.DEPENDS_ON_FATIGUE, "ctr" if ctr.sign else "revenue")
    return _Outcome("inconclusive", Reason.NOT_SIGNIFICANT, "ctr")


def _judge_unequal_volume(step: Comparison, *, baseline_withholds: bool) -> _Outcome:
    objective, shown_change = select_objective(step), step.shown_change or 0
    change = objective.get_change(step)
    if shown_change < 0 and earns_more(step):
        return _Outcome("pass", Reason.GAIN_WITH_FEWER_ADS, objective.name)
    if not change or baseline_withholds:
        return _Outcome("inconclusive", Reason.UNEQUAL_VOLUME)
    # The share of the objective lost, divided by the share of ads withheld. Random withholding has a ratio of 1.
    uncorrected = objective.get_change(step.uncorrected) or change
    loss_ratios = [change.scale(1 / shown_change), step.replacement_share or uncorrected.scale(1 / shown_change)]
    if all(ratio.high is not None and ratio.high < 1 for ratio in loss_ratios):
        return _Outcome("pass", Reason.BETTER_THAN_RANDOM, objective.name)
    if all(ratio.low is not None and ratio.low > 1 for ratio in loss_ratios):
        return _Outcome("fail", Reason.WORSE_THAN_RANDOM, objective.name)
    return _Outcome("inconclusive", Reason.SIMILAR_TO_RANDOM, objective.name)


class Harm(Enum):
    TOO_FEW_CLICKS = auto()
    UNDETECTED = auto()
    DETECTED = auto()
    UNRECOVERED = auto()  # no significant cost, but the log ends before the arm recovers
    NOT_SIGNIFICANT = auto()


def classify_harm(result: RunResult, incidents: list[Incident]) -> tuple[Harm | None, list[Incident]]:
    """Return the worst outcome among `incidents`, and the harmful ones behind it. None if no cost was measured."""
    if arms.has_too_few_clicks(result):
        return Harm.TOO_FEW_CLICKS, []
    measured = [incident for incident in incidents if incident.episodes and incident.cost]
    harmful = [incident for incident in measured if _is_harmful(result, incident)]
    if undetected := [incident for incident in harmful if not incident.detected]:
        return Harm.UNDETECTED, undetected
    if harmful:
        return Harm.DETECTED, harmful
    if any(map(is_unrecovered, measured)):
        return Harm.UNRECOVERED, []
    if any(get_cost_changes(result, incident)[1] for incident in measured):
        return Harm.NOT_SIGNIFICANT, []
    return None, []


def _is_harmful(result: RunResult, incident: Incident) -> bool:
    clicks, log_loss = get_cost_changes(result, incident)
    return bool((clicks and clicks.sign < 0) or (log_loss and log_loss.sign > 0))


def is_unrecovered(incident: Incident) -> bool:
    return incident.seconds_to_recover is None and incident.cost is not None and incident.bad_labels > 0


def get_cost_changes(result: RunResult, incident: Incident) -> tuple[Estimate | None, Estimate | None]:
    """Return the change in clicks and in log loss. A result of 0.1.0 has them without intervals."""
    if arms.has_too_few_clicks(result) or (incident.cost and incident.cost.too_few_clicks):
        return None, None
    if incident.cost:
        clicks_lost, log_loss = incident.cost.clicks_lost, incident.cost.added_log_loss
    else:
        clicks_lost, log_loss = (
            None if value is None else Estimate(value=value, low=None, high=None)
            for value in (incident.clicks_lost, incident.added_log_loss)
        )
    return clicks_lost.scale(-1) if clicks_lost else None, log_loss
