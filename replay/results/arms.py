"""How the arms of a run differ, and which of its comparisons are reported. No arm is identified by its name."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from replay.metrics.schema import MIN_CLICKS, Comparison
lazy from replay.results.run import RunResult

# Each has a `Factor` of its own, which is derived from the run's outcome.
_SETTINGS_WITH_FACTORS = {"preset", "model", "policy", "keep", "min_score"}


class Factor(Enum):
    """What an arm changes relative to its baseline."""

    MODEL = auto()
    FEWER_ADS = auto()  # only the arm withholds ads
    MORE_ADS = auto()  # only the baseline withholds ads
    VOLUME = auto()  # both withhold ads, with different settings
    POLICY = auto()
    LEARNING = auto()
    NO_LEARNING = auto()
    FEEDBACK = auto()
    NO_FEEDBACK = auto()
    SETTING = auto()


@dataclass(frozen=True)
class Difference:
    factor: Factor
    setting: str = ""  # the field name, for `Factor.SETTING`


def find_differences(result: RunResult, comparison: Comparison) -> list[Difference]:
    """Return what `comparison.arm` does that `comparison.against` does not."""
    treatment, baseline = result.scenario.of(comparison.arm), result.scenario.of(comparison.against)
    treatment_values, baseline_values = treatment.model_dump(), baseline.model_dump()
    differences = [Difference(factor) for factor in _find_factors(result, comparison)]
    for setting in sorted((treatment.overridden_names | baseline.overridden_names) - _SETTINGS_WITH_FACTORS):
        if treatment_values.get(setting) != baseline_values.get(setting):
            differences.append(Difference(Factor.SETTING, setting))
    return differences


def _find_factors(result: RunResult, comparison: Comparison) -> Iterator[Factor]:
    arm, against = comparison.arm, comparison.against
    treatment, baseline = result.scenario.of(arm), result.scenario.of(against)
    arm_withholds, baseline_withholds = (get_withheld_share(result, name) != 0 for name in (arm, against))
    if treatment.model != baseline.model:
        yield Factor.MODEL
    if comparison.volume == "different":
        if not arm_withholds:
            yield Factor.MORE_ADS
        elif not baseline_withholds:
            yield Factor.FEWER_ADS
        elif (treatment.keep, treatment.min_score) != (baseline.keep, baseline.min_score):
            yield Factor.VOLUME
    if arm_withholds and treatment.policy != (baseline.policy if baseline_withholds else "threshold"):
        yield Factor.POLICY
    if is_learning(result, arm) != is_learning(result, against):
        yield Factor.LEARNING if is_learning(result, arm) else Factor.NO_LEARNING
    if uses_feedback(result, arm) != uses_feedback(result, against):
        yield Factor.FEEDBACK if uses_feedback(result, arm) else Factor.NO_FEEDBACK


def get_withheld_share(result: RunResult, arm: str) -> float:
    show_rate = result.arms[arm].show_rate
    return 0 if show_rate is None else 1 - show_rate


def is_learning(result: RunResult, arm: str) -> bool:
    """A fixed score cannot learn under any preset, so this reads the outcome and not the settings."""
    return result.arms[arm].joiner is not None


def uses_feedback(result: RunResult, arm: str) -> bool:
    return is_learning(result, arm) and result.scenario.of(arm).uses_feedback and result.log.users > 0


def is_ablation(result: RunResult) -> bool:
    """Whether the arms are presets, each of which adds one factor to the previous one."""
    return not result.scenario.arm


def compares_models(result: RunResult, comparison: Comparison) -> bool:
    """Whether both arms show every ad, so that only their scores can differ."""
    return not (get_withheld_share(result, comparison.arm) or get_withheld_share(result, comparison.against))


def has_too_few_clicks(result: RunResult) -> bool:
    """Whether the run has too few clicks to rank arms or features."""
    min_clicks = min(arm.clicks for arm in result.arms.values())
    return min_clicks < MIN_CLICKS and all(comparison.too_few_clicks for comparison in result.comparisons)


def get_comparison(result: RunResult, arm: str, against: str) -> Comparison:
    return {(comparison.arm, comparison.against): comparison for comparison in result.comparisons}[arm, against]


def select_steps(result: RunResult) -> list[Comparison]:
    """Return the comparison of each arm with the previous one, where the two differ."""
    adjacent_arms = list(pairwise(result.arms))
    return [
        comparison
        for comparison in result.comparisons
        if (comparison.against, comparison.arm) in adjacent_arms and find_differences(result, comparison)
    ]


def select_headlines(result: RunResult) -> list[Comparison]:
    """Return the comparison of each arm with its earliest baseline. For an ablation, return only the last arm's."""
    names = list(result.arms)
    ordered = sorted(
        result.comparisons, key=lambda comparison: (names.index(comparison.arm), -names.index(comparison.against))
    )
    headlines = list({comparison.arm: comparison for comparison in ordered}.values())
    return headlines[-1:] if is_ablation(result) else headlines
