"""Builds a sweep's result from its runs: the comparison groups, the `--max-loss` choice and the trade-off curves."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Self, cast

from policies.rules import RuleSpec
from replay.experiments.sweep.combinations import SEED_SETTINGS, SettingPath, exclude_names, filter_names
from replay.experiments.sweep.decisions import compute_loss, get_relative_withheld_share, get_reportable_change
from replay.experiments.sweep.masking import iter_masking_notes
from replay.experiments.sweep.runs import Candidate, CompletedRun, PlannedRun, group_runs, list_varied_names
from replay.experiments.sweep.schema import (
    COST_TIE_RATIO,
    OBJECTIVES,
    CandidateResult,
    ComparisonGroup,
    FailedRun,
    MaxLossChoice,
    Objective,
    SettingValues,
    SweepResult,
    SweepRun,
    TradeoffCurve,
    TradeoffPoint,
    UnrankedReason,
    format_settings,
)
from replay.metrics.aggregates import CLICKS, LABELS
from replay.metrics.arms import compute_arm_metrics
from replay.metrics.comparisons import compare_arms
from replay.metrics.schema import MIN_CLICKS
from replay.version import VERSION
from simulator.errors import InputError, suggest_choice
from simulator.parsing import parse_percent

_DELIVERY_SETTINGS = {"policy", "keep", "min_score", "explore"}  # these decide which ads are shown
_VOLUME_SETTINGS = {"keep", "min_score"}
_ENVIRONMENT_SETTINGS = {"fault", "fault_cost", "pricing", "warmup", "fatigue_correction"}  # not tunable in production
# An outage or a lower show rate reduces training cost, but is a condition and must never be selected as cheapest.
_CONDITION_SETTINGS = _ENVIRONMENT_SETTINGS | _DELIVERY_SETTINGS | {"arms", "preset"}
_REPORTED_METRICS = {"ne", "calibration", "ctr", "show_rate", "clicks", "revenue_per_day"}


@dataclass(frozen=True)
class SelectionCriteria:
    margin: float
    objective: Objective | None  # None infers it from the settings that are compared
    max_loss: float | None
    has_value: bool  # whether the log has a value column

    @classmethod
    def parse(cls, margin: float | str, objective: str | None, max_loss: float | str | None, has_value: bool) -> Self:
        if objective is not None and objective not in OBJECTIVES:
            raise InputError(f"--objective: {objective!r} is not a choice. {suggest_choice(objective, OBJECTIVES)}")
        if objective == "revenue" and not has_value:
            raise InputError(
                "--objective revenue requires the value of each ad, and this log has no value column. "
                "Name one with --column value=NAME, or use --objective clicks."
            )
        if objective == "ne" and max_loss is not None:
            raise InputError(
                "--max-loss limits the cost of showing fewer ads, which --objective ne does not measure. Use "
                "--objective revenue or clicks. To find the cheapest setting near the best NE, use --margin."
            )
        limit = None if max_loss is None else _parse_fraction("--max-loss", max_loss)
        return cls(_parse_fraction("--margin", margin), cast(Objective | None, objective), limit, has_value)


def _parse_fraction(flag: str, value: float | str) -> float:
    percent = parse_percent(value)
    with suppress(ValueError):
        fraction = float(str(value)) if percent is None else float(percent) / 100
        if 0 <= fraction < 1:
            return fraction
    raise InputError(f"{flag} must be at least 0 and below 1, got {value}. For one percent, give 1% or 0.01.")


def build_sweep_result(
    varied: list[str], runs: list[CompletedRun], failures: list[FailedRun], criteria: SelectionCriteria
) -> SweepResult:
    partitions = list(_partition_runs(runs, has_max_loss=criteria.max_loss is not None))
    groups = [_compare_candidates(conditions, candidates, criteria) for conditions, candidates in partitions]
    choice = None
    if groups and criteria.max_loss is not None:
        choice = _choose_within_loss(partitions[0][1], groups[0].by, criteria.max_loss)
    return SweepResult(
        version=VERSION,
        varied=varied,
        margin=criteria.margin,
        objective=criteria.objective,
        choice=choice,
        contests=groups,
        tradeoff=list(_iter_tradeoff_curves(runs)),
        notes=list(dict.fromkeys([*iter_masking_notes(runs), *(note for run in runs for note in run.result.notes)])),
        failures=failures,
        runs=[SweepRun(vary=run.vary, result=run.result) for run in runs],
    )


def _partition_runs(runs: list[CompletedRun], has_max_loss: bool) -> Iterator[tuple[SettingValues, list[Candidate]]]:
    """Yield the conditions and the candidates of each comparison group."""
    varied = list_varied_names(runs)
    compared = names = exclude_names(varied, SEED_SETTINGS)
    if not has_max_loss:
        compared = exclude_names(names, _CONDITION_SETTINGS) or filter_names(names, {"policy"}) or names or varied
    conditions = [name for name in names if name not in compared]
    for group in group_runs(enumerate(runs), conditions):
        pools = group_runs(group.items(), compared)
        candidates = [Candidate(pool[min(pool)].get_values(compared or runs[0].vary), pool) for pool in pools]
        yield candidates[0].first_run.get_values(conditions), candidates


def _compare_candidates(
    conditions: SettingValues, candidates: list[Candidate], criteria: SelectionCriteria
) -> ComparisonGroup:
    compared = list(candidates[0].vary)
    is_delivery = criteria.max_loss is not None or not exclude_names(compared, _DELIVERY_SETTINGS)
    objective = criteria.objective or (_select_delivery_objective(candidates, criteria) if is_delivery else "ne")
    unranked_reason = _find_unranked_reason(candidates, objective)
    seeds = set.intersection(*(set(candidate.get_aggregates()) for candidate in candidates))
    best = cheapest = agreeing_count = within_margin = None
    if unranked_reason in (None, "alone", "seeds"):
        losses = _compute_losses(candidates, objective)
        best = losses.index(min(losses))
        if not unranked_reason and not is_delivery and exclude_names(compared, _CONDITION_SETTINGS):
            within_margin = _check_margin(losses, criteria.margin)
            cheapest = _select_cheapest(dict(compress(enumerate(candidates), within_margin)), losses)
            by_seed = (_compute_losses(candidates, objective, seed) if len(seeds) > 1 else losses for seed in seeds)
            agreeing_count = sum(_check_margin(seed_losses, criteria.margin)[cheapest] for seed_losses in by_seed)
    results = []
    for index, candidate in enumerate(candidates):
        run = candidate.first_run
        result = CandidateResult(
            vary=candidate.vary,
            runs=list(candidate.runs),
            arm=run.arm,
            **candidate.metrics.model_dump(include=_REPORTED_METRICS),
            coverage=candidate.coverage,
            cost=candidate.cost,
            against_baseline=candidate.compare_with_baseline() if is_delivery and run.arm != run.baseline else None,
            against_best=None if best is None or best == index else candidate.compare_with(candidates[best]),
            within_margin=within_margin[index] if within_margin else None,
        )
        results.append(result)
    return ComparisonGroup(
        given=conditions,
        by=objective,
        delivery=is_delivery,
        obstacle=unranked_reason,
        standings=results,
        best=best,
        cheapest=cheapest,
        seeds=len(seeds),
        seeds_agreeing=agreeing_count,
    )


def _select_delivery_objective(candidates: list[Candidate], criteria: SelectionCriteria) -> Objective:
    """Showing fewer ads raises CTR by itself, so CTR ranks only candidates that are paced to the same volume."""
    if criteria.has_value:
        return "revenue"
    equal_volume = all(candidate.is_volume_matched(candidates[0]) for candidate in candidates)
    return "ctr" if equal_volume and criteria.max_loss is None else "clicks"


def _find_unranked_reason(candidates: list[Candidate], objective: Objective) -> UnrankedReason | None:
    if max(candidate.metrics.clicks for candidate in candidates) < MIN_CLICKS:
        return "few clicks"
    if any(candidate.metrics.ne is None for candidate in candidates):
        return "unscored"
    if len({candidate.metrics.opportunities for candidate in candidates}) > 1:
        return "other rows"
    if len(candidates) == 1:
        return "alone"
    if objective != "ne" and all(candidate.metrics.show_rate == 1 for candidate in candidates):
        return "all shown"
    return None if exclude_names(candidates[0].vary, SEED_SETTINGS) else "seeds"


def _compute_losses(candidates: list[Candidate], objective: Objective, seed: int | None = None) -> list[float]:
    """Return values proportional to `objective`, signed so that lower is better, for `seed` or else all seeds."""
    by_seeds = [candidate.get_aggregates() for candidate in candidates]
    samples = [list(by_seed.values()) if seed is None else [by_seed[seed]] for by_seed in by_seeds]
    if objective == "ne":
        return [compute_arm_metrics(sample).ne or math.inf for sample in samples]
    # Only comparisons are corrected for fatigue and pacing error, so compare every candidate with one reference.
    reference = max(range(len(candidates)), key=lambda index: candidates[index].metrics.clicks)
    losses = []
    for candidate, sample in zip(candidates, samples, strict=True):
        equal_volume = candidate.is_volume_matched(candidates[reference])
        change = get_reportable_change(
            objective, compare_arms("", "", sample, samples[reference], equal_volume=equal_volume)
        )
        losses.append(-(1 + change.value) if change else math.inf)
    return losses


def _check_margin(losses: list[float], margin: float) -> list[bool]:
    return [loss <= min(losses) + abs(min(losses)) * margin for loss in losses]


def _select_cheapest(candidates: dict[int, Candidate], losses: list[float]) -> int:
    """Costs vary slightly with the ads shown, so near ties go to the smaller model, then to the lower loss."""
    # An unknown `work_per_row` counts as the highest known one.
    reference = max((candidate.cost for candidate in candidates.values()), key=lambda cost: cost.work_per_row or 0)
    costs = {index: candidate.cost.compute_ratio(reference) for index, candidate in candidates.items()}

    def get_sort_key(index: int) -> tuple[float, int, float]:
        work, spec = candidates[index].cost.work_per_row, candidates[index].first_run.get_spec()
        return math.inf if work is None else work, spec.warmup.hyperparameters.tree_rows, losses[index]

    return min((index for index in costs if costs[index] <= min(costs.values()) * COST_TIE_RATIO), key=get_sort_key)


def validate_max_loss_runs(runs: list[PlannedRun]) -> None:
    if names := filter_names(runs[0].vary, _ENVIRONMENT_SETTINGS | {"arms"}):
        raise InputError(f"--max-loss chooses between settings, and {names[0]} is not a choice. Sweep it separately.")
    for run in runs:
        if run.arm == run.baseline:
            raise InputError(
                f"--max-loss measures the loss against the first arm, {run.baseline}, so the sweep must evaluate a "
                "later one. Give two arms, as in --arms static,feedback."
            )
        if paced_arm := next((arm for arm in (run.baseline, run.arm) if run.get_spec(arm).volume_reference), None):
            raise InputError(
                f"--max-loss cannot use the arm {paced_arm}, which is only paced to the rule's volume. Put an arm that "
                "shows every ad first and the rule's arm last, as in --arms static,feedback."
            )
    if not any(run.get_spec().delivery for run in runs):
        raise InputError(
            f"--max-loss chooses how many ads to withhold, but the arm {runs[0].arm} shows them all. Give it a rule, "
            "as in --policy backoff:rest=20m --vary policy.after=3,5,10."
        )


def _choose_within_loss(candidates: list[Candidate], objective: Objective, max_loss: float) -> MaxLossChoice:
    """Choose the candidate that shows the fewest ads within `max_loss`.

    To avoid selection bias, the choice is made on one half of the users and evaluated on the other half.
    """
    trials = [candidate.compare_with_baseline(half=0) for candidate in candidates]
    losses = [compute_loss(objective, trial).value for trial in trials]
    passing = [
        index
        for index, loss in enumerate(losses)
        if loss <= max_loss and get_relative_withheld_share(trials[index]) > 0
    ]
    chosen = min(passing, key=lambda index: (trials[index].shown_change, losses[index]), default=None)
    held_out = None if chosen is None else candidates[chosen].compare_with_baseline(half=1)
    return MaxLossChoice(max_loss=max_loss, trials=trials, chosen=chosen, held_out=held_out)


def _iter_tradeoff_curves(runs: list[CompletedRun]) -> Iterator[TradeoffCurve]:
    """The points of one curve differ only in volume settings and rule parameters."""
    varied = list_varied_names(runs)
    if not filter_names(varied, {*_VOLUME_SETTINGS, "policy"}):
        return
    parameters = [name for name in varied if SettingPath.parse(name).parameter]
    curve_settings = [name for name in exclude_names(varied, _VOLUME_SETTINGS) if name not in parameters]
    for group in group_runs(enumerate(runs), curve_settings):
        first_run = group[min(group)]
        spec = first_run.settings.policy_spec
        policy = spec.name if parameters and isinstance(spec, RuleSpec) else str(spec)
        name = f"{policy} {format_settings(first_run.get_values(exclude_names(curve_settings, {'policy'})))}".strip()
        points = sorted((_build_point(index, run) for index, run in group.items()), key=lambda point: point.show_rate)
        yield TradeoffCurve(name=name, policy=policy, arm=first_run.arm, points=points)


def _build_point(index: int, run: CompletedRun) -> TradeoffPoint:
    arm, by_seed = run.result.arms[run.arm], run.aggregates[run.arm].values()
    kept, logged = (sum(aggregates.by_bucket[:, column].sum() for aggregates in by_seed) for column in (CLICKS, LABELS))
    comparison = None if run.arm == run.baseline else run.baseline_comparison
    return TradeoffPoint(
        run=index,
        show_rate=arm.show_rate or 0,
        ctr=arm.ctr,
        clicks_kept=kept / logged if logged else None,
        **{name: getattr(comparison, name, None) for name in ("ctr_lift", "clicks_change", "revenue_change")},
    )
