"""Reports each fault: whether the guard detected it, and its cost relative to the fault-free run."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replay.formats import format_plural, format_seconds
from replay.metrics.aggregates import CLICKS, LOSS, ROWS, SHOWN, MetricAggregates
from replay.metrics.arms import compute_timeline
from replay.metrics.resampling import MIN_CLICK_VARIANCE, compute_estimate, resample_sums
from replay.metrics.schema import MIN_CLICKS
from replay.notes import format_note
from replay.results.run import Episode, FaultCost, Incident
from replay.runner.plan import Plan
from replay.runner.simulation import Outcome
from simulator.durations import NEVER, SECOND, format_time, parse_time
from simulator.events import BoolArray, IntArray
from simulator.faults.specs import FaultSpec
from simulator.specs import ArmSpec, LearningSpec
from simulator.training.guard import GUARD_CHECK_INTERVAL_US, Trip
from simulator.training.records import FaultImpact, TrainingRecords

MAX_TIMELINE_MARKS = 200
_CALIBRATION_TOLERANCE = 0.05  # relative to the predicted clicks of the fault-free run
_MIN_DETECTABLE_LABELS = 50  # wrong labels per episode; fewer are within the noise of real clicks


class _EpisodeTimes(NamedTuple):
    """One element per episode. `NEVER` marks an event that did not occur, or whose time is unknown."""

    start_us: IntArray
    end_us: IntArray
    detected_us: IntArray
    recovered_us: IntArray


def match_episodes(impact: FaultImpact, trip: Trip) -> BoolArray:
    """Return a mask of the episodes with wrong labels that the guard had seen at `trip`, but the trusted model not."""
    return (impact.first_us <= trip.at_us) & (impact.last_us >= trip.trusted_us)


def build_incidents(plan: Plan, outcomes: Mapping[ArmSpec, Outcome]) -> list[Incident]:
    learning = {arm: specs[0].learning for arm, specs in plan.arms.items() if specs[0].learning}
    incidents = []
    for fault in dict.fromkeys(fault for spec in learning.values() for fault in spec.faults):
        for arm, spec in learning.items():
            if fault in spec.faults:
                seeds = [outcomes[seed_spec] for seed_spec in plan.arms[arm]]
                fault_free = [outcomes[other].aggregates for other in plan.fault_free_arms.get((arm, fault), [])]
                incidents.append(_build_incident(arm, spec, fault, seeds, fault_free))
    return incidents


def _build_incident(
    arm: str, spec: LearningSpec, fault: FaultSpec, seeds: list[Outcome], fault_free: list[MetricAggregates]
) -> Incident:
    records, faulty = [seed.records for seed in seeds if seed.records], [seed.aggregates for seed in seeds]
    impacts = [seed.impacts[spec.faults.index(fault)] for seed in records]
    seed_times = []
    for index, impact in enumerate(impacts):
        miscalibrated = _find_miscalibrated_spans(faulty[index], fault_free[index]) if fault_free else None
        seed_times.append(_compute_episode_times(records[index], impact, miscalibrated))
    times = _EpisodeTimes(*map(np.concatenate, zip(*seed_times, strict=True)))
    episode_count, wrong_count = len(times.start_us), sum(impact.wrong_label_count for impact in impacts)
    delays = (times.detected_us - times.start_us)[times.detected_us < NEVER] / SECOND
    is_recovered = episode_count and times.recovered_us.max() < NEVER
    cost = _compute_cost(faulty, fault_free) if fault_free else None
    return Incident(
        fault=str(impacts[0].episodes.fault),
        arm=arm,
        episodes=episode_count,
        spans=[_build_episode(*times_us) for times_us in np.transpose(seed_times[0])[:MAX_TIMELINE_MARKS]],
        detected=len(delays),
        seconds_to_detect=delays.mean() if len(delays) else None,
        seconds_to_recover=np.mean(times.recovered_us - times.end_us) / SECOND if is_recovered else None,
        bad_labels=round(wrong_count / len(seeds)),
        bad_examples_learned=round(sum(impact.learned_count for impact in impacts) / len(seeds)),
        added_log_loss=cost and cost.added_log_loss and cost.added_log_loss.value,
        clicks_lost=cost and (round(cost.clicks_lost.value) if cost.clicks_lost else 0),
        cost=cost,
        verdict=_format_verdict(episode_count, wrong_count, delays.tolist(), has_guard=spec.guard != "off"),
        timeline_without=compute_timeline(arm, fault_free) if fault_free else [],
    )


def _build_episode(start_us: int, end_us: int, *optional_times_us: int) -> Episode:
    detected_at, recovered_at = (format_time(time_us) if time_us < NEVER else None for time_us in optional_times_us)
    return Episode(start=format_time(start_us), end=format_time(end_us), caught=detected_at, recovered=recovered_at)


@np.errstate(all="ignore")
def _compute_cost(faulty: list[MetricAggregates], fault_free: list[MetricAggregates]) -> FaultCost:
    """Each list has one element per seed. Both runs have the same users, so the intervals are paired."""
    bucket_mask = fault_free[0].by_bucket[:, ROWS] > 0
    lost = np.subtract([run.by_bucket for run in fault_free], [run.by_bucket for run in faulty])
    added_losses = []
    for pair in zip(faulty, fault_free, strict=True):
        treatment_loss, baseline_loss = (resample_sums(run.by_bucket[:, LOSS], bucket_mask) for run in pair)
        added_losses.append(treatment_loss / baseline_loss - 1)
    min_variance = min(np.abs(lost[:, :, SHOWN]).sum() / len(lost), MIN_CLICK_VARIANCE)
    clicks_lost = compute_estimate([resample_sums(seed[:, CLICKS], bucket_mask) for seed in lost], min_variance)
    return FaultCost(
        clicks_lost=clicks_lost if lost[:, :, [SHOWN, CLICKS]].any() else None,
        added_log_loss=compute_estimate(added_losses),
        ads_lost=round(lost[:, :, SHOWN].sum() / len(lost)),
        too_few_clicks=np.mean([run.by_bucket[:, CLICKS].sum() for run in fault_free]) < MIN_CLICKS,
    )


def _find_miscalibrated_spans(faulty: MetricAggregates, fault_free: MetricAggregates) -> list[tuple[int, int]]:
    """Return the timeline intervals in which the predicted clicks of `faulty` deviate from those of `fault_free`."""
    points, baselines = compute_timeline("", [faulty]), compute_timeline("", [fault_free])
    starts = [parse_time(point.time) for point in points]
    return [
        (start, end)
        for start, end, point, baseline in zip(starts, [*starts[1:], NEVER], points, baselines, strict=True)
        if abs(point.predicted_clicks - baseline.predicted_clicks) > _CALIBRATION_TOLERANCE * baseline.predicted_clicks
    ]


def _compute_episode_times(
    records: TrainingRecords, impact: FaultImpact, miscalibrated: list[tuple[int, int]] | None
) -> _EpisodeTimes:
    """An episode also counts as detected if an earlier trip still has the trainer disconnected.

    It has recovered once the trainer is connected and the scores are calibrated. If `miscalibrated` is None, there is
    no fault-free run, and only the guard's trips determine the recovery time.
    """
    start_us, end_us = impact.episodes.starts_us, impact.episodes.ends_us
    disconnections = [(trip.at_us, trip.resumed_us or NEVER) for trip in records.trips]
    detected_us = np.full(len(start_us), NEVER)
    for trip, (from_us, until_us) in zip(records.trips, disconnections, strict=True):
        disconnected_mask = (from_us <= impact.first_us) & (impact.first_us <= min(until_us, NEVER - 1))
        detected_us[(match_episodes(impact, trip) | disconnected_mask) & (detected_us == NEVER)] = from_us
    recovered_us = end_us.copy()
    for from_us, until_us in sorted([*(miscalibrated or []), *disconnections]):
        affected_mask = from_us <= np.maximum(recovered_us, impact.last_us + GUARD_CHECK_INTERVAL_US)
        recovered_us[affected_mask & (recovered_us < until_us)] = until_us
    if miscalibrated is None and not np.any(detected_us < NEVER):
        recovered_us[:] = NEVER
    return _EpisodeTimes(start_us, end_us, np.maximum(detected_us, start_us), recovered_us)


def _format_verdict(episode_count: int, wrong_count: int, delays: list[float], has_guard: bool) -> str:
    if not episode_count:
        return format_note("fault_inactive")
    if not wrong_count:
        return format_note("no_wrong_labels")
    if not has_guard:
        return format_note("guard_off")
    if delays:
        delay = format_seconds(sum(delays) / len(delays))
        if episode_count == 1:
            return format_note("fault_detected", delay=delay)
        return format_note("episodes_detected", detected_count=len(delays), episode_count=episode_count, delay=delay)
    if wrong_count < _MIN_DETECTABLE_LABELS * episode_count:
        labels_per_episode = max(round(wrong_count / episode_count), 1)
        return format_note("too_few_wrong_labels", wrong_labels=format_plural(labels_per_episode, "wrong label"))
    return format_note("within_drift")
