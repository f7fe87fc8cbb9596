"""Builds a run's result from the outcomes of its arms."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from statistics import fmean

from replay.formats import join_names
from replay.logs.summary import LogSummary
from replay.metrics.arms import compute_arm_metrics, compute_timeline
from replay.metrics.comparisons import compare_arms
from replay.metrics.segments import compute_segments
from replay.notes import format_note
from replay.results.run import ArmResult, GuardResult, Importance, JoinerResult, RunResult, TrainingResult, TripResult
from replay.runner.incidents import MAX_TIMELINE_MARKS, build_incidents, match_episodes
from replay.runner.plan import Plan, get_score_columns
from replay.runner.simulation import Outcome
from replay.version import VERSION
from simulator.durations import format_time
from simulator.models.inputs import can_learn
from simulator.serving.features import FEEDBACK_WIDTH
from simulator.specs import ArmSpec, BuiltinModel
from simulator.training.records import TrainingRecords

_PACING_TOLERANCE = 0.001  # the largest difference from the target show rate that gets no note


def assemble_result(log: LogSummary, plan: Plan, outcomes: Mapping[ArmSpec, Outcome]) -> RunResult:
    aggregates = {arm: [outcomes[spec].aggregates for spec in specs] for arm, specs in plan.arms.items()}
    names = list(plan.arms)
    comparisons = []
    for baseline, arm in [*pairwise(names), *((names[0], arm) for arm in names[2:])]:
        is_matched = is_volume_matched(plan.arms[arm][0], plan.arms[baseline][0])
        comparisons.append(compare_arms(arm, baseline, aggregates[arm], aggregates[baseline], equal_volume=is_matched))
    return RunResult(
        version=VERSION,
        scenario=plan.scenario,
        log=log,
        warmup_end=format_time(plan.warmup_end_us + 1),
        arms={arm: _build_arm_result(specs, outcomes) for arm, specs in plan.arms.items()},
        comparisons=comparisons,
        segments=compute_segments(aggregates, comparisons),
        fatigue=next((outcome.fatigue for outcome in outcomes.values() if outcome.fatigue), None),
        incidents=build_incidents(plan, outcomes),
        notes=[*iter_notes(log, plan, outcomes)],
        timeline=[point for arm in names for point in compute_timeline(arm, aggregates[arm])],
    )


def is_volume_matched(treatment: ArmSpec, baseline: ArmSpec) -> bool:
    """Return whether both arms have the same pacing target, so that their comparison can be volume-corrected."""
    return (treatment.is_paced or baseline.is_paced) and _get_volume_target(treatment) == _get_volume_target(baseline)


def _get_volume_target(spec: ArmSpec) -> ArmSpec | float:
    """Return what determines the volume of `spec`: another arm, a share of the ads, or `spec` itself."""
    return spec.volume_reference or (spec.delivery and spec.delivery.keep) or spec


def _build_arm_result(specs: list[ArmSpec], outcomes: Mapping[ArmSpec, Outcome]) -> ArmResult:
    records = {spec.warmup.seed: record for spec in specs if (record := outcomes[spec].records)}
    seeds, layout = list(records.values()), outcomes[specs[0]].layout
    thresholds = [threshold for spec in specs if (threshold := outcomes[spec].threshold) is not None]
    return ArmResult(
        **dict(compute_arm_metrics([outcomes[spec].aggregates for spec in specs])),
        joiner=_build_joiner_result(seeds) if seeds else None,
        guard=_build_guard_result(records) if seeds else None,
        training=_build_training_result(seeds) if seeds else None,
        importance=_rank_features(specs[0], outcomes[specs[0]]),
        features=[name for name in specs[0].warmup.features if name in layout.categories + layout.numeric],
        threshold=fmean(thresholds) if thresholds else None,
    )


def _build_joiner_result(seeds: list[TrainingRecords]) -> JoinerResult:
    # Rounding running totals keeps joined + late + lost equal to the arm's clicks when seeds are averaged.
    joined = round(fmean(records.joined for records in seeds))
    received = round(fmean(records.joined + records.late for records in seeds))
    clicks = round(fmean(records.joined + records.late + records.lost for records in seeds))
    label_count = sum(records.served_label_count for records in seeds)
    total_age_ms = sum(records.total_label_age_ms for records in seeds)
    return JoinerResult(
        joined=joined,
        late=received - joined,
        lost=clicks - received,
        coverage=joined / clicks if clicks else None,
        peak_size=max(records.peak_size for records in seeds),
        mean_label_age_seconds=total_age_ms / label_count / 1000 if label_count else None,
    )


def _build_guard_result(records_by_seed: dict[int, TrainingRecords]) -> GuardResult:
    trips = [
        TripResult(
            at=format_time(trip.at_us),
            resumed=None if trip.resumed_us is None else format_time(trip.resumed_us),
            false_alarm=not any(match_episodes(impact, trip).any() for impact in records.impacts),
            seed=seed,
        )
        for seed, records in records_by_seed.items()
        for trip in records.trips
    ]
    discarded_count = sum(records.discarded for records in records_by_seed.values())
    sent_count = sum(records.sent_label_count for records in records_by_seed.values())
    return GuardResult(
        discarded=round(discarded_count / len(records_by_seed)),
        discarded_share=discarded_count / max(sent_count, 1),
        false_alarms=sum(trip.false_alarm for trip in trips),
        trips=trips,
    )


def _build_training_result(seeds: list[TrainingRecords]) -> TrainingResult:
    return TrainingResult(
        publishes=round(fmean(records.publishes for records in seeds)),
        retrains=round(fmean(len(records.retrains_us) for records in seeds)),
        rows_trained=round(fmean(records.rows_trained for records in seeds)),
        retrained_at=[format_time(time_us) for time_us in seeds[0].retrains_us[:MAX_TIMELINE_MARKS]],
    )


def _rank_features(spec: ArmSpec, outcome: Outcome) -> list[Importance]:
    names = outcome.layout.categories + outcome.layout.numeric
    feedback_start = len(names) - FEEDBACK_WIDTH[spec.warmup.feedback]
    shares: dict[tuple[str, bool], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for measure, values in outcome.importance.items():
        for column, fraction in enumerate(values / values.sum() if values.any() else ()):
            shares[names[column], column >= feedback_start][measure] += float(fraction)
    ranked = sorted(shares.items(), key=lambda item: -sum(item[1].values()))
    return [Importance(feature=name, feedback=feedback, **share) for (name, feedback), share in ranked]


def _iter_pacing_misses(plan: Plan, outcomes: Mapping[ArmSpec, Outcome]) -> Iterator[str]:
    for arm, specs in plan.arms.items():
        targets = map(_get_volume_target, specs)
        target_rate = fmean(outcomes[target].show_rate if isinstance(target, ArmSpec) else target for target in targets)
        show_rate = fmean(outcomes[spec].show_rate for spec in specs)
        if abs(show_rate - target_rate) > _PACING_TOLERANCE:
            yield format_note("pacer_missed_arm", arm=arm, shown_share=show_rate, target_share=target_rate)


def iter_notes(log: LogSummary, plan: Plan, outcomes: Mapping[ArmSpec, Outcome]) -> Iterator[str]:
    if misses := list(_iter_pacing_misses(plan, outcomes)):
        yield format_note("pacer_missed", misses="; ".join(misses))
    specs = {arm: specs[0] for arm, specs in plan.arms.items()}
    learning = {arm: spec.learning for arm, spec in specs.items() if spec.learning}
    if any(can_learn(spec.warmup.model) and not outcomes[spec].is_warmup_trained for spec in specs.values()):
        yield format_note("empty_warmup")
    used_features = {name for spec in specs.values() for name in spec.warmup.features}
    unused_columns = get_score_columns(plan.scenario).intersection(log.features) - used_features
    if unused_columns and any(can_learn(spec.warmup.model) for spec in specs.values()):
        yield format_note("unused_score_columns", columns=join_names(sorted(unused_columns)))
    if arms := [arm for arm in learning if specs[arm].warmup.model is BuiltinModel.GBDT]:
        yield format_note("trees_learn_at_retrains", arms=join_names(arms))
    if not learning and any(plan.scenario.of(arm).fault for arm in specs):
        yield format_note("no_learning_arm")
    if any(spec.faults and specs[arm].is_paced for arm, spec in learning.items()):
        yield format_note("pacing_hides_collapse")
    if any(spec.guard != "off" and not spec.window_us for spec in learning.values()):
        yield format_note("guard_with_zero_window")
