"""Replay the control of a real A/B test under the treatment's policy, and compare that with the treatment."""

from dataclasses import dataclass
from math import erfc, sqrt
from statistics import fmean

import numpy as np

from policies.rules import RuleSpec
from replay.metrics.aggregates import CLICKS, REVENUE, SHOWN
from replay.metrics.agreement import ObservedSums, compute_agreement, has_too_few_clicks
from replay.notes import format_note
from replay.results.backtest import BacktestResult, ExperimentGroup, TrafficSplit
from replay.runner.assembly import iter_notes
from replay.runner.execution import Progress, run_plan
from replay.runner.plan import build_plan
from replay.runner.source import ReplaySource
from replay.scenario import Scenario
from replay.version import VERSION
from simulator.durations import format_time
from simulator.errors import InputError
from simulator.models.inputs import can_learn
lazy from replay.logs import Log

_SAMPLE_RATIO_ALPHA = 0.001  # the customary significance level for a sample ratio mismatch
_MAX_USER_OVERLAP = 0.01  # as a fraction of the smaller bucket's users
# The fraction of the test's duration that only one bucket may cover. A sparse bucket starts late and ends early by
# chance, so the mean duration of `_TIME_GAP_IMPRESSIONS` of its impressions is added.
_MAX_TIME_GAP, _TIME_GAP_IMPRESSIONS = 0.05, 20


@dataclass(frozen=True)
class AbTest:
    """The design of an A/B test. `control` and `treatment` are values of `column`."""

    column: str
    control: str
    treatment: str
    treatment_share: float

    def __post_init__(self) -> None:
        if self.control == self.treatment:
            raise InputError(f"--control and --treatment are both {self.control!r}. Name two different buckets.")
        if not 0 < self.treatment_share < 1:
            raise InputError(f"--treatment-share must be between 0 and 1, such as 0.1, not {self.treatment_share:g}.")


def backtest_log(log: Log, scenario: Scenario, test: AbTest, progress: Progress | None = None) -> BacktestResult:
    if not log.summary.users:
        raise InputError("backtest compares users, and this log has none. Name their ids with --column user_id=NAME")
    logs = {value: _select_group(log, test.column, value) for value in (test.control, test.treatment)}
    plan = build_plan(logs[test.control], _build_treatment_scenario(scenario))
    [specs] = plan.arms.values()
    warmup_end_us = plan.warmup_end_us if plan.warmup_end_us >= plan.log.start_us else log.start_us - 1
    observed = [_sum_observed(bucket_log, value, warmup_end_us, specs[0].pricing) for value, bucket_log in logs.items()]
    source = ReplaySource.from_log(plan.log, plan.specs)
    outcomes = run_plan(source, plan, progress=progress)
    replayed = [outcomes[spec].aggregates for spec in specs]

    metrics, agrees = compute_agreement(replayed, *observed)
    reach = fmean(aggregates.reached_user_count for aggregates in replayed)
    return BacktestResult(
        version=VERSION,
        scenario=plan.scenario,
        log=log.summary,
        warmup_end=format_time(warmup_end_us + 1),
        split=_check_split(test, logs, observed, reach),
        metrics=metrics,
        agrees=agrees,
        too_few_clicks=has_too_few_clicks(replayed, observed[1]),
        fatigue_corrected=any(metric.plain for metric in metrics.values()),
        fatigue=outcomes[specs[0]].fatigue,
        notes=[note for note in iter_notes(source.summary, plan, outcomes) if note != format_note("empty_warmup")],
    )


def _select_group(log: Log, column: str, value: str) -> Log:
    with_column = log.with_columns(raw=[column])
    try:
        return log.filter_rows({column: [value]})
    except InputError:
        raw = next(iter(with_column.iter_batches())).raw
        values = sorted(map(str, raw[column].drop_null().unique()[:10].to_pylist())) if raw else []
        raise InputError(f"No impression has {value!r} in {column}. Its values include: {', '.join(values)}.") from None


def _build_treatment_scenario(scenario: Scenario) -> Scenario:
    """Keep only the last arm. The live policy ran from the first ad, so only a model that must learn gets a warm-up."""
    arm = scenario.of(scenario.arms[-1])
    needs_warmup = not isinstance(arm.policy_spec, RuleSpec) and can_learn(arm.model_spec)
    warmup = scenario.warmup if needs_warmup or "warmup" in scenario.model_fields_set else "0"
    return scenario.having(arms=[arm.name], by=(), fault_cost="off", warmup=warmup)


def _sum_observed(log: Log, value: str, warmup_end_us: int, pricing: str) -> ObservedSums:
    if log.end_us <= warmup_end_us:
        raise InputError(f"The bucket {value!r} has no impression after the warm-up. Both must cover the same time.")
    batches = ReplaySource.from_log(log).batches()
    scored = (batch[int(batch.time_us.searchsorted(warmup_end_us, "right")) :] for batch in batches)
    return ObservedSums.from_batches(filter(len, scored), pricing=pricing, has_value=log.schema.has_value)


def _check_split(test: AbTest, logs: dict[str, Log], observed: list[ObservedSums], reach: float) -> TrafficSplit:
    """`reach` is the number of the control's users to whom the replayed policy shows an ad."""
    control, treatment = map(_summarize_group, logs, logs.values(), observed, strict=True)
    user_count, share = reach + treatment.users, test.treatment_share
    z_score = abs(treatment.users - share * user_count) / sqrt(max(user_count, 1) * share * (1 - share))
    p_value = erfc(z_score / sqrt(2))
    reached_share = share * reach / max(control.users, 1)
    overlap_count = len(np.intersect1d(observed[0].user_hashes, observed[1].user_hashes, assume_unique=True))
    starts, ends = zip(*((log.start_us, log.end_us) for log in logs.values()), strict=True)
    max_gap = _MAX_TIME_GAP + _TIME_GAP_IMPRESSIONS / min(control.impressions, treatment.impressions)
    return TrafficSplit(
        column=test.column,
        control=control,
        treatment=treatment,
        planned_share=share,
        expected_share=reached_share / (reached_share + 1 - share),
        balance_p_value=p_value,
        balanced=p_value >= _SAMPLE_RATIO_ALPHA,
        users_in_both=overlap_count,
        separate=overlap_count <= _MAX_USER_OVERLAP * min(control.users, treatment.users),
        simultaneous=min(ends) - max(starts) >= (1 - max_gap) * (max(ends) - min(starts)),
    )


def _summarize_group(value: str, log: Log, observed: ObservedSums) -> ExperimentGroup:
    sums = observed.by_bucket.sum(axis=0)
    return ExperimentGroup(
        value=value,
        users=len(observed.user_hashes),
        impressions=round(sums[SHOWN]),
        clicks=round(sums[CLICKS]),
        revenue=sums[REVENUE] if log.schema.has_value else None,
        start=log.summary.start,
        end=log.summary.end,
    )
