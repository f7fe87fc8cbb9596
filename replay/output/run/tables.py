"""A run's tables. Each fits 80 columns. An optional table is None if it would be empty."""

from replay.formats import (
    MISSING,
    UNIT_FORMATTERS,
    format_count,
    format_estimate,
    format_number,
    format_plural,
    format_seconds,
    format_share,
)
from replay.metrics.registry import DELIVERY_METRICS, METRICS, MODEL_METRICS, Metric
from replay.metrics.schema import MIN_CLICKS, Comparison
from replay.output.comparison import format_change_column
from replay.output.page import Table
from replay.output.run.arms import label_comparisons
from replay.results import arms
from replay.results.run import RunResult

_MAX_CHANGE_COLUMNS = 3


def build_arms_table(result: RunResult) -> Table:
    def format_column(name: str, min_clicks: int = 0) -> dict[str, list[str]]:
        values = [getattr(arm, name) if arm.clicks >= min_clicks else None for arm in arm_results]
        return {METRICS[name].label: list(map(UNIT_FORMATTERS[METRICS[name].unit], values))}

    arm_results = list(result.arms.values())
    columns = {"arm": list(result.arms), "shown": [format_share(arm.show_rate) for arm in arm_results]}
    columns |= format_column("clicks")
    if arms.has_too_few_clicks(result):
        footnote = "With so few clicks, differences between arms are chance, so no rate is given."
        return Table.from_columns(columns, [footnote])
    columns |= format_column("ctr", MIN_CLICKS)
    if any(arm.revenue_per_day for arm in arm_results):
        columns |= format_column("revenue_per_day", MIN_CLICKS)
    columns |= format_column("ne") | format_column("auc")
    columns["calibration"] = [format_number(arm.calibration, 3) for arm in arm_results]
    if any(arm.joiner for arm in arm_results):
        columns["coverage"] = [format_share(arm.joiner.coverage if arm.joiner else None) for arm in arm_results]
    null_reasons = [
        f"No {METRICS[name].label}: {arm.why_null[name]}."
        for arm in arm_results
        for name in ("ctr", "ne", "calibration", "auc")
        if name in arm.why_null
    ]
    return Table.from_columns(columns, list(dict.fromkeys(null_reasons)))


def get_volume_marker(comparison: Comparison) -> str:
    return "*" if comparison.volume == "different" else ""


def select_metrics(result: RunResult) -> list[Metric]:
    """Return the metrics whose changes best distinguish the arms."""
    if all(arms.compares_models(result, comparison) for comparison in result.comparisons):
        return MODEL_METRICS
    metrics = [metric for metric in DELIVERY_METRICS + MODEL_METRICS if any(map(metric.get_change, result.comparisons))]
    has_model_headline = any(arms.compares_models(result, headline) for headline in arms.select_headlines(result))
    if has_model_headline and METRICS["revenue"] in metrics:
        metrics.remove(METRICS["clicks"])  # frees a column for NE, the only metric in which those arms differ
    return metrics[:_MAX_CHANGE_COLUMNS]


def build_changes_table(result: RunResult, metrics: list[Metric]) -> Table | None:
    rows, is_ablation = label_comparisons(result), arms.is_ablation(result)
    if all(comparison.too_few_clicks for comparison in rows.values()) or not metrics:
        return None
    columns = {"step" if is_ablation else "arms": [label + get_volume_marker(row) for label, row in rows.items()]}
    columns |= {metric.label: format_change_column(metric, rows.values(), "too few clicks") for metric in metrics}
    opening = "Each arm against the one before. " if is_ablation else ""
    seeds = f", with the noise between {result.scenario.repeats} seeds" if result.scenario.repeats > 1 else ""
    footnotes = [f"{opening}Brackets hold 95% intervals{seeds}."]
    if any(map(get_volume_marker, rows.values())):
        footnotes.append("* Volumes differ, and showing fewer ads raises CTR by itself.")
    return Table.from_columns(columns, footnotes)


def build_uncorrected_table(result: RunResult) -> Table | None:
    """List the changes before their correction for fatigue."""
    rows = {
        label + get_volume_marker(comparison): comparison.uncorrected
        for label, comparison in label_comparisons(result).items()
        if comparison.fatigue_corrected and comparison.uncorrected and not comparison.too_few_clicks
    }
    columns = {"plain replay": list(rows)}
    for metric in DELIVERY_METRICS:
        changes = [metric.get_change(row) for row in rows.values()]
        if any(changes):
            columns[metric.label] = [format_estimate(change) for change in changes]
    return Table.from_columns(columns) if rows else None


def build_joiner_table(result: RunResult) -> Table | None:
    guards = {name: arm.guard for name, arm in result.arms.items() if result.scenario.of(name).guard != "off"}
    rows = []
    for name, arm in result.arms.items():
        if joiner := arm.joiner:
            row = [name, *map(format_count, (joiner.joined, joiner.late, joiner.lost))]
            row += [format_seconds(joiner.mean_label_age_seconds), format_count(joiner.peak_size)]
            if guard := guards.get(name):
                rows.append([*row, format_share(guard.discarded_share), format_count(len(guard.trips))])
            else:
                rows.append([*row, MISSING, "no guard"])
    headers = ["joiner", "joined", "late", "never arrived", "label age", "peak size", "discarded", "trips"]
    footnotes = [
        f"{name}: {format_plural(guard.false_alarms, 'false alarm')}, which no fault explains."
        for name, guard in guards.items()
        if guard and guard.false_alarms
    ]
    if result.scenario.repeats > 1 and any(guard and guard.trips for guard in guards.values()):
        footnotes.append(f"Trips are counted over all {result.scenario.repeats} seeds.")
    return Table(headers, rows, footnotes) if rows else None
