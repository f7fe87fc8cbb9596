"""Translates a scenario into the specs of the arms that must be simulated."""

from dataclasses import dataclass, replace

from replay.logs.columns.formats import normalize_name
from replay.scenario import ArmSettings, Scenario
from replay.scenario.settings import PACING_SETTINGS, validate_no_pacing
from simulator.durations import format_approx_duration, parse_duration
from simulator.errors import InputError
from simulator.faults.specs import FaultSpec
from simulator.models.inputs import can_learn
from simulator.parsing import parse_percent
from simulator.plugins import PluginSpec
from simulator.policy_specs import PrioritySpec
from simulator.serving.delivery import is_rule
from simulator.specs import ArmSpec, DeliverySpec, Hyperparameters, LearningSpec, LoggedColumn, MetricsSpec, WarmupSpec
lazy from replay.logs import Log


@dataclass(frozen=True)
class Plan:
    """The arms to simulate. Each list has one spec per seed."""

    scenario: Scenario
    log: Log  # without the columns that leak the label
    warmup_end_us: int
    arms: dict[str, list[ArmSpec]]
    fault_free_arms: dict[tuple[str, FaultSpec], list[ArmSpec]]  # keyed by the arm and the fault removed from it

    @property
    def specs(self) -> list[ArmSpec]:
        """All distinct specs. An arm that is paced to a rule's volume comes after that rule's arm."""
        specs = [spec for specs in [*self.arms.values(), *self.fault_free_arms.values()] for spec in specs]
        return list(dict.fromkeys([*filter(None, (spec.volume_reference for spec in specs)), *specs]))


def build_plan(log: Log, scenario: Scenario) -> Plan:
    if log.validation_errors:
        raise InputError(log.validation_errors[0])
    end_us = compute_warmup_end_us(log, scenario.warmup)
    if end_us >= log.end_us:
        raise InputError(
            f"--warmup {scenario.warmup} leaves nothing to score: it reaches the log's last instant (the log spans "
            f"{format_approx_duration(log.end_us - log.start_us)}). Shorten it, or start cold with --warmup 0."
        )
    log = log.exclude_leaks()
    arms = _build_arm_specs(scenario, log, end_us)
    fault_free_arms = {}
    for arm, specs in arms.items():
        settings = scenario.of(arm)
        for fault in settings.fault:
            fault.schedule.validate_span(str(fault), log.start_us, end_us + 1, log.end_us)
            if specs[0].learning and settings.fault_cost == "on":
                fault_free_arms[arm, fault] = [_remove_fault(spec, fault) for spec in specs]
    return Plan(scenario, log, end_us, arms, fault_free_arms)


def compute_warmup_end_us(log: Log, warmup: str) -> int:
    """Return the last microsecond of the warm-up. A percentage never splits rows that have the same timestamp."""
    percent = parse_percent(warmup)
    if percent is None:
        return log.start_us + parse_duration(warmup) - 1
    return log.get_time_at_rank(int(percent * log.summary.impressions / 100)) - 1


def _remove_fault(spec: ArmSpec, fault: FaultSpec) -> ArmSpec:
    """Return `spec` without `fault`. Its volume reference loses `fault` too, which can change a rule's volume."""
    if spec.delivery and spec.volume_reference:
        spec = replace(spec, delivery=replace(spec.delivery, volume_of=_remove_fault(spec.volume_reference, fault)))
    if not spec.learning:
        return spec
    faults = tuple(other for other in spec.learning.faults if other != fault)
    return replace(spec, learning=replace(spec.learning, faults=faults))


def _build_arm_specs(scenario: Scenario, log: Log, warmup_end_us: int) -> dict[str, list[ArmSpec]]:
    arms = list(map(scenario.of, scenario.arms))
    score_columns = get_score_columns(scenario)
    default_features = tuple(name for name in log.summary.features if name not in score_columns)

    def build_seed_spec(arm: ArmSettings, seed: int) -> ArmSpec:
        features = default_features if arm.features is None else log.resolve_features(arm.features)
        unpaced = _build_spec(arm, scenario, features, seed, warmup_end_us)
        if rule := _find_volume_reference(arm, arms, scenario):
            # A rule doesn't explore, so neither does the arm that it is compared with.
            return replace(
                unpaced, delivery=DeliverySpec(PrioritySpec("threshold"), volume_of=build_seed_spec(rule, seed))
            )
        return unpaced

    seeds = range(scenario.seed, scenario.seed + scenario.repeats)
    return {arm.name: [build_seed_spec(arm, seed) for seed in seeds] for arm in arms}


def get_score_columns(scenario: Scenario) -> set[str]:
    """Return the columns of `column:` models in all defined arms, so that `--arms` changes no arm's features."""
    models = [scenario.model_spec, *(scenario.of(table.name).model_spec for table in scenario.arm)]
    return {normalize_name(model.name) for model in models if isinstance(model, LoggedColumn)}


def _find_volume_reference(arm: ArmSettings, arms: list[ArmSettings], scenario: Scenario) -> ArmSettings | None:
    """Return the next arm that sets its own volume, or else the `feedback` arm, provided that its policy is a rule."""
    if not arm.matches_volume:
        return None
    index = arms.index(arm)
    candidates = (
        other for other in [*arms[index:], *arms[:index]] if not other.matches_volume and _build_delivery_spec(other)
    )
    reference = next(candidates, None) or scenario.of("feedback")
    return reference if is_rule(reference.policy_spec) else None


def _build_spec(
    arm: ArmSettings, scenario: Scenario, features: tuple[str, ...], seed: int, warmup_end_us: int
) -> ArmSpec:
    model = arm.model_spec
    trainable = can_learn(model)
    learns = arm.learns and trainable
    hyperparameters = Hyperparameters(
        optimizer=arm.optimizer,
        learning_rate=arm.learning_rate,
        trees=arm.trees,
        leaves=arm.leaves,
        tree_rows=arm.tree_rows,
        negative_rate=arm.negative_rate if learns and isinstance(model, PluginSpec) else 1.0,
    )
    warmup = WarmupSpec(
        seed=seed,
        end_us=warmup_end_us,
        session_gap_us=parse_duration(arm.session_gap),
        feedback=arm.feedback if arm.uses_feedback and trainable else None,
        features=tuple(sorted(features)),
        model=model,
        hyperparameters=hyperparameters,
        # A smaller `train_rows` applies only to retrains, and must not change the static arm.
        max_rows=max(arm.train_rows, Scenario.model_fields["train_rows"].default),
    )
    metrics = MetricsSpec(scenario.by, scenario.fatigue_correction == "on", parse_duration(scenario.session_gap))
    return ArmSpec(
        warmup, _build_learning_spec(arm) if learns else None, _build_delivery_spec(arm), arm.pricing, metrics
    )


def _build_learning_spec(arm: ArmSettings) -> LearningSpec:
    return LearningSpec(
        window_us=parse_duration(arm.window),
        emit_on_click=arm.emit == "on-click",
        late_clicks=arm.late_clicks,
        publish_every_us=None if arm.publish_every == "never" else parse_duration(arm.publish_every),
        retrain_every_us=None if arm.retrain_every == "never" else parse_duration(arm.retrain_every),
        retrain_takes_us=parse_duration(arm.retrain_takes),
        offline_lag_us=parse_duration(arm.offline_lag),
        train_rows=arm.train_rows,
        negative_rate=arm.negative_rate,
        sample_rate=arm.sample_rate,
        guard=arm.guard,
        faults=arm.fault,
    )


def _build_delivery_spec(arm: ArmSettings) -> DeliverySpec | None:
    if is_rule(arm.policy_spec):
        # Pacing that an arm with its own rule inherits is meant for other arms.
        checked_names = arm.overridden_names if "policy" in arm.overridden_names else PACING_SETTINGS
        validate_no_pacing(arm.policy, arm.model_dump(include=set(checked_names), exclude_defaults=True))
        return DeliverySpec(arm.policy_spec)
    if arm.min_score is not None:
        return DeliverySpec(arm.policy_spec, min_score=arm.min_score, explore=arm.explore)
    return DeliverySpec(arm.policy_spec, arm.keep, explore=arm.explore) if arm.keep < 1 else None
