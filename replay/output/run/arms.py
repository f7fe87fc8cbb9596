"""Descriptions of a run's arms and of their differences."""

from policies.rules import RuleSpec
from replay.formats import format_share, join_names
from replay.metrics.schema import Comparison
from replay.results import arms
from replay.results.arms import Difference, Factor
from replay.results.run import RunResult
from replay.scenario.scenario import format_flag_values
from simulator.plugins import PluginSpec, format_short_name

# A noun for each factor, and a predicate that follows the arm's name.
_TEMPLATES = {
    Factor.MODEL: ("the model", "uses the model {model} in place of {baseline_model}"),
    Factor.FEWER_ADS: ("fewer ads", "{volume}"),
    Factor.MORE_ADS: ("more ads", "{volume}"),
    Factor.VOLUME: ("volume", "{volume}"),
    Factor.POLICY: ("the {policy_kind}", "follows the {policy_kind} {policy}"),
    Factor.LEARNING: ("freshness", "keeps learning"),
    Factor.NO_LEARNING: ("freezing", "is frozen"),
    Factor.FEEDBACK: ("feedback", "uses each user's feedback"),
    Factor.NO_FEEDBACK: ("no feedback", "uses no feedback"),
}


def describe_differences(result: RunResult, comparison: Comparison) -> dict[str, str]:
    """Map a noun for each difference between the two arms to a predicate that follows the arm's name."""
    differences = arms.find_differences(result, comparison)
    return dict(_describe_difference(result, comparison, difference) for difference in differences)


def _describe_difference(result: RunResult, comparison: Comparison, difference: Difference) -> tuple[str, str]:
    treatment, baseline = result.scenario.of(comparison.arm), result.scenario.of(comparison.against)
    if difference.factor is Factor.SETTING:
        key, name = difference.setting, difference.setting.replace("_", "-")
        values = (settings.model_dump().get(key) for settings in (treatment, baseline))
        new, old = (" ".join(format_flag_values(key, value)) for value in values)
        return name, f"has {name} {new} in place of {old}"
    fields = {
        "model": _abbreviate_name(result, treatment.model),
        "baseline_model": _abbreviate_name(result, baseline.model),
        "policy": _abbreviate_name(result, treatment.policy),
        "policy_kind": "rule" if isinstance(treatment.policy_spec, RuleSpec) else "policy",
        "volume": _describe_volume(result, comparison.arm),
    }
    noun, predicate = _TEMPLATES[difference.factor]
    return noun.format_map(fields), predicate.format_map(fields)


def _abbreviate_name(result: RunResult, name: str) -> str:
    """Return the short name of a model or policy, unless another one in the run has the same short name."""
    others = {other for arm in map(result.scenario.of, result.arms) for other in (arm.model, arm.policy)} - {name}
    return name if format_short_name(name) in map(format_short_name, others) else format_short_name(name)


def _describe_volume(result: RunResult, arm: str) -> str:
    withheld_share = arms.get_withheld_share(result, arm)
    return f"withholds {format_share(withheld_share)} of the ads" if withheld_share else "shows every ad"


def describe_arm(result: RunResult, arm: str) -> str:
    settings, predicates = result.scenario.of(arm), []
    if len(result.scenario.models) > 1:
        predicates.append(f"uses the model {_abbreviate_name(result, settings.model)}")
    predicates.append("keeps learning" if arms.is_learning(result, arm) else "does not learn after the warm-up")
    if arms.uses_feedback(result, arm):
        predicates.append("uses each user's recent feedback")
    volume = _describe_volume(result, arm)
    if arms.get_withheld_share(result, arm):
        volume += f" by the policy {_abbreviate_name(result, settings.policy)}"
    elif isinstance(settings.policy_spec, RuleSpec):
        volume += f", since the rule {settings.policy} never applies"
    return f"It {join_names([*predicates, volume])}."


def label_comparisons(result: RunResult) -> dict[str, Comparison]:
    """Return the rows of the table of changes, by label."""
    headlines = arms.select_headlines(result)
    if not arms.is_ablation(result):
        return {f"{row.arm} vs {row.against}": row for row in [*headlines, *result.comparisons]}
    steps = arms.select_steps(result)
    rows = {" + ".join(describe_differences(result, step)).replace("the ", ""): step for step in steps}
    if len(rows) > 1 and headlines[0] not in rows.values():
        rows["total"] = headlines[0]
    return rows


def is_rule_arm(result: RunResult, arm: str) -> bool:
    """A plug-in's spec does not say whether it is a rule. It is one if it applies without a pacer or a `min_score`."""
    settings = result.scenario.of(arm)
    if isinstance(settings.policy_spec, PluginSpec):
        is_applied = settings.keep < 1 or arms.get_withheld_share(result, arm) > 0
        return is_applied and result.arms[arm].threshold is None and settings.min_score is None
    return isinstance(settings.policy_spec, RuleSpec)


def find_importance_arm(result: RunResult) -> str | None:
    """Return the last arm that has feature importances."""
    return next((name for name, arm in reversed(result.arms.items()) if arm.importance), None)
