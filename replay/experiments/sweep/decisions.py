"""A sweep's decisions. They depend only on the stored data, so a result that lacks them gets them when it is loaded."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from replay.experiments.sweep.schema import (
    COST_TIE_RATIO,
    ComparisonGroup,
    DecisionType,
    MaxLossChoice,
    Objective,
    SweepDecision,
    SweepReason,
    SweepResult,
    format_settings,
)
from replay.metrics.registry import METRICS
from replay.metrics.schema import Comparison, Estimate
from replay.results.decision import Status, earns_more, select_cost_metric

# The choice of --max-loss is near the limit by design, so its interval nearly always straddles it. It still passes
# unless the loss could exceed this multiple of the limit.
_MAX_LOSS_RATIO = 2
_LIMIT_REASONS: dict[Status, SweepReason] = {
    "pass": SweepReason.WITHIN_LIMIT,
    "fail": SweepReason.OVER_LIMIT,
    "inconclusive": SweepReason.STRADDLES_LIMIT,
}


class Loss(NamedTuple):
    """A relative loss and its 95% interval. A gain is negative, and an unknown value is infinite."""

    low: float
    value: float
    high: float

    def check_limit(self, limit: float) -> Status:
        """Return `pass` if the entire interval is within `limit`, and `fail` if it is entirely beyond it."""
        if self.high <= limit:
            return "pass"
        return "fail" if self.low > limit else "inconclusive"


@dataclass(frozen=True)
class _Judgement:
    """The fields of a `SweepDecision` that a rule determines."""

    question: DecisionType
    status: Status
    reason: SweepReason
    selected: int | None = None
    alternative: int | None = None
    undecided: list[int] = field(default_factory=list)
    side_effect: Objective | None = None
    trades_revenue: bool = False


def get_reportable_change(objective: Objective, comparison: Comparison | None) -> Estimate | None:
    """Return the change in `objective`, or None if `comparison` has too few clicks."""
    if comparison is None or comparison.too_few_clicks:
        return None
    return METRICS[objective].get_change(comparison)


def compute_loss(objective: Objective, comparison: Comparison | None) -> Loss:
    change = get_reportable_change(objective, comparison)
    if change is None:
        return Loss(-math.inf, math.inf, math.inf)
    low, high = (-math.inf, math.inf) if change.low is None or change.high is None else (change.low, change.high)
    if METRICS[objective].better == "lower":
        return Loss(low, change.value, high)
    return Loss(-high, -change.value, -low)


def get_relative_withheld_share(comparison: Comparison) -> float:
    """Return the share of the baseline's ads that the arm withholds."""
    return 0.0 - (comparison.shown_change or 0.0)


def rank_alternatives(group: ComparisonGroup) -> list[int]:
    """Return the indices of all candidates but the best, by ascending loss against it."""
    losses = {
        index: compute_loss(group.by, candidate.against_best).value
        for index, candidate in enumerate(group.standings)
        if candidate.against_best
    }
    return sorted(losses, key=losses.__getitem__)


def _get_improvement_sign(objective: Objective, comparison: Comparison | None) -> int:
    """Return 1 for a significant improvement in `objective`, -1 for a significant regression, and otherwise 0."""
    if comparison is None or comparison.too_few_clicks:
        return 0
    sign = comparison.get_sign(METRICS[objective].change_key)
    return -sign if METRICS[objective].better == "lower" else sign


def add_decisions(result: SweepResult) -> None:
    """Set the limit checks and the decisions of `result`, which is under construction."""
    for group in result.contests:
        for candidate in group.standings:
            if group.cheapest is not None and candidate.against_best:
                candidate.margin_status = compute_loss(group.by, candidate.against_best).check_limit(result.margin)
    if choice := result.choice:
        losses = [compute_loss(result.contests[0].by, trial) for trial in choice.trials]
        choice.within_limit = [loss.value <= choice.max_loss for loss in losses]
    # 0.1.0 stored an answer but no conclusion, and none of the data that the rules need.
    if result.answer and not result.conclusion:
        return
    judgements = [_judge_group(group, result.choice) for group in result.contests]
    for index, group in enumerate(result.contests):
        group.decision = _build_decision(result, [index], judgements[index])
    if len(judgements) == 1:
        result.decision = result.contests[0].decision
    elif judgements:
        result.decision = _build_decision(result, *_combine_judgements(result.contests, judgements))


def _build_decision(result: SweepResult, group_indices: list[int], judgement: _Judgement) -> SweepDecision:
    group = result.contests[group_indices[0]]
    candidate = group.standings[judgement.selected or 0]
    return SweepDecision(
        arm=candidate.arm,
        against=result.runs[candidate.runs[0]].result.scenario.arms[0],
        metric=group.by,
        contests=group_indices,
        **vars(judgement),
    )


def _judge_group(group: ComparisonGroup, choice: MaxLossChoice | None) -> _Judgement:
    if group.obstacle == "few clicks":
        return _Judgement("unranked", "inconclusive", SweepReason.TOO_FEW_CLICKS)
    if choice:
        return _judge_choice(choice, group.by)
    if group.obstacle or group.best is None:
        return _Judgement("unranked", "inconclusive", SweepReason.NOT_RANKED)
    if group.delivery:
        judge = _judge_equal_volume if group.has_equal_volume else _judge_unequal_volume
        return judge(group, group.best)
    if group.cheapest is None:
        return _judge_sensitivity(group, group.best)
    if group.cheapest == group.best:
        return _judge_best(group, group.best)
    return _judge_cheapest(group, group.cheapest)


def _judge_sensitivity(group: ComparisonGroup, best: int) -> _Judgement:
    """Conditions, such as faults, are measured and not chosen: compare the worst with the best."""
    worst = rank_alternatives(group)[-1]
    comparison = group.standings[worst].against_best
    if compute_loss(group.by, comparison) == (0, 0, 0):
        return _Judgement("sensitivity", "pass", SweepReason.NO_DIFFERENCE, best, worst)
    if _get_improvement_sign(group.by, comparison):
        return _Judgement("sensitivity", "fail", SweepReason.SIGNIFICANT_LOSS, best, worst)
    return _Judgement("sensitivity", "inconclusive", SweepReason.NOT_SIGNIFICANT, best, worst)


def _judge_cheapest(group: ComparisonGroup, cheapest: int) -> _Judgement:
    """Judge a cheapest setting that is not the best one."""
    candidate = group.standings[cheapest]
    status: Status = "pass" if candidate.margin_status == "pass" else "inconclusive"
    # A setting that passes on NE may still lose revenue.
    cost = select_cost_metric(candidate.against_best)
    side_effect = cost if group.by == "ne" and _get_improvement_sign(cost, candidate.against_best) < 0 else None
    return _Judgement("cheapest", status, _LIMIT_REASONS[status], cheapest, group.best, side_effect=side_effect)


def _judge_best(group: ComparisonGroup, best: int) -> _Judgement:
    """Judge a best setting that is also the cheapest within the margin."""
    candidates, alternatives = group.standings, rank_alternatives(group)
    best_cost = candidates[best].cost
    cheaper = [index for index in alternatives if candidates[index].cost.compute_ratio(best_cost) <= COST_TIE_RATIO]
    if not cheaper:
        return _Judgement("cheapest", "pass", SweepReason.BEST_IS_CHEAPEST, best, alternatives[0])
    if undecided := [index for index in cheaper if candidates[index].margin_status != "fail"]:
        return _Judgement("cheapest", "inconclusive", SweepReason.CHEAPER_STRADDLES_LIMIT, best, cheaper[0], undecided)
    return _Judgement("cheapest", "pass", SweepReason.CHEAPER_OVER_LIMIT, best, cheaper[0])


def _judge_equal_volume(group: ComparisonGroup, best: int) -> _Judgement:
    candidates, alternatives = group.standings, rank_alternatives(group)
    if undecided := sorted(
        index for index in alternatives if _get_improvement_sign(group.by, candidates[index].against_best) >= 0
    ):
        return _Judgement(
            "delivery", "inconclusive", SweepReason.LEAD_NOT_SIGNIFICANT, best, alternatives[0], undecided
        )
    trades = not earns_more(candidates[best].against_baseline)
    return _Judgement("delivery", "pass", SweepReason.SIGNIFICANT_LEAD, best, alternatives[0], trades_revenue=trades)


def _judge_unequal_volume(group: ComparisonGroup, best: int) -> _Judgement:
    """The best is nearly always at one end of the range of volumes, so the alternative is the other end."""
    show_rates = [candidate.show_rate or 0 for candidate in group.standings]
    furthest = max(rank_alternatives(group), key=lambda index: abs(show_rates[index] - show_rates[best]))
    comparison = group.standings[best].against_baseline
    if group.by in ("revenue", "clicks") and comparison and comparison.get_sign(METRICS[group.by].change_key) > 0:
        return _Judgement("delivery", "pass", SweepReason.SIGNIFICANT_GAIN, best, furthest)
    return _Judgement("delivery", "inconclusive", SweepReason.UNEQUAL_VOLUME, best, furthest)


def _judge_choice(choice: MaxLossChoice, objective: Objective) -> _Judgement:
    held_out, limit = choice.held_out, choice.max_loss
    if all(trial.too_few_clicks for trial in choice.trials) or (held_out and held_out.too_few_clicks):
        return _Judgement("max_loss", "inconclusive", SweepReason.TOO_FEW_CLICKS)
    if held_out is None:
        return _judge_nearest_trial(choice, objective)
    loss = compute_loss(objective, held_out)
    status = loss.check_limit(limit)
    reason = _LIMIT_REASONS[status]
    if loss.value <= limit and loss.high <= _MAX_LOSS_RATIO * limit:
        status = "pass"
    return _Judgement("max_loss", status, reason, choice.chosen, trades_revenue=not earns_more(held_out))


def _judge_nearest_trial(choice: MaxLossChoice, objective: Objective) -> _Judgement:
    """No setting was chosen, so judge the one that loses the least of those that withhold ads."""
    trials = {index: trial for index, trial in enumerate(choice.trials) if get_relative_withheld_share(trial) > 0}
    losses = {index: compute_loss(objective, trial) for index, trial in trials.items()}
    if not losses:
        return _Judgement("max_loss", "fail", SweepReason.NOTHING_WITHHELD)
    nearest = min(losses, key=lambda index: losses[index].value)
    status: Status = "fail" if losses[nearest].check_limit(choice.max_loss) == "fail" else "inconclusive"
    return _Judgement("max_loss", status, _LIMIT_REASONS[status], alternative=nearest)


def _combine_judgements(groups: list[ComparisonGroup], judgements: list[_Judgement]) -> tuple[list[int], _Judgement]:
    """Combine the judgements of groups under different conditions. Also return the indices of the supporting groups."""
    indices = list(range(len(groups)))
    if groups[0].obstacle and all(group.obstacle == groups[0].obstacle for group in groups):
        largest = max(indices, key=lambda index: groups[index].standings[0].clicks or 0)
        return [largest], judgements[largest]
    if any(judgement.question not in ("cheapest", "delivery") for judgement in judgements):
        return indices, _Judgement("consistency", "inconclusive", SweepReason.DEPENDS_ON_CONDITIONS)
    selections = [format_settings(groups[index].standings[judgements[index].selected or 0].vary) for index in indices]
    most_frequent = max(selections, key=selections.count)
    agreeing = [index for index in indices if selections[index] == most_frequent]
    selected = judgements[agreeing[0]].selected
    if agreeing != indices:
        return agreeing, _Judgement("consistency", "inconclusive", SweepReason.DEPENDS_ON_CONDITIONS, selected)
    status: Status = "pass" if all(judgement.status == "pass" for judgement in judgements) else "inconclusive"
    reason, trades = SweepReason.SAME_IN_ALL_CONDITIONS, any(judgement.trades_revenue for judgement in judgements)
    return agreeing, _Judgement("consistency", status, reason, selected, trades_revenue=trades)
