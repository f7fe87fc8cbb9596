"""The phrases that a sweep's answer, tables and charts share."""

from replay.experiments.sweep.decisions import get_relative_withheld_share, get_reportable_change
from replay.experiments.sweep.schema import CandidateResult, Objective
from replay.formats import format_change, format_interval, format_share
from replay.metrics.registry import METRICS
from replay.metrics.schema import Comparison
from replay.results.decision import select_cost_metric

SUPERLATIVES = {
    "ne": "the lowest NE",
    "revenue": "the most revenue",
    "clicks": "the most clicks",
    "ctr": "the highest CTR",
}
COST_LABELS = {
    "publishes": "publishes",
    "retrains": "retrains",
    "rows_trained": "rows trained",
    "joiner_size": "joiner size",
    "work_per_row": "work per row",
}


def format_percent(share: float) -> str:
    """Format a share that the user typed, without rounding it."""
    return f"{share * 100:g}%"


def format_withheld(record: CandidateResult | Comparison) -> str:
    """Format the share of ads withheld: of all ads for a candidate, and of the baseline's ads for a comparison."""
    return format_share(
        get_relative_withheld_share(record) if isinstance(record, Comparison) else 1 - (record.show_rate or 0)
    )


def describe_changes(comparison: Comparison | None, *objectives: Objective) -> str:
    """Return a phrase such as `changes revenue by -2.0% (95% interval -2.5% to -1.5%) and CTR by +9.1%`."""
    phrases = []
    for objective in objectives:
        if change := get_reportable_change(objective, comparison):
            suffix = f" ({format_interval(change)})" if objective == objectives[0] and change.value else ""
            phrases.append(f"{METRICS[objective].label} by {format_change(change.value)}{suffix}")
    return f"changes {' and '.join(phrases)}" if phrases else "has too few clicks to compare"


def describe_tradeoff(comparison: Comparison | None, objective: Objective) -> str:
    return describe_changes(comparison, *pair_objective(objective, comparison))


def pair_objective(objective: Objective, comparison: Comparison | None) -> tuple[Objective, Objective]:
    """Return `objective` and the metric that is reported with it: CTR never appears without its cost."""
    return objective, select_cost_metric(comparison) if objective == "ctr" else "ctr"
