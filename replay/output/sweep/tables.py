"""A sweep's tables."""

from collections.abc import Iterator, Sequence

from replay.experiments.sweep.decisions import get_relative_withheld_share, get_reportable_change
from replay.experiments.sweep.schema import CandidateResult, ComparisonGroup, MaxLossChoice, Objective, format_settings
from replay.formats import (
    MISSING,
    format_count,
    format_estimate,
    format_money,
    format_number,
    format_share,
    format_signed_money,
)
from replay.metrics.registry import METRICS
from replay.metrics.schema import Comparison
from replay.output.comparison import format_change_column
from replay.output.page import Table
from replay.output.sweep import phrases
from replay.output.sweep.phrases import COST_LABELS, SUPERLATIVES, format_percent, format_withheld
from replay.results.decision import select_cost_metric

type Rows = list[CandidateResult]
type Columns = dict[str, list[str]]
_MARGIN_LABELS = {None: "", "pass": "within", "fail": "over", "inconclusive": "straddles"}
_COST_FOOTNOTE = "Work per row counts the weights and tree nodes that are read to score one impression."
_MONEY_FOOTNOTE = (
    "A withheld slot stays empty. Replacement is what an ad in each such slot would have to earn to make up the loss. "
    "Amounts are in the log's own currency."
)


def iter_group_tables(group: ComparisonGroup, margin: float) -> Iterator[Table]:
    rows = group.standings
    if group.obstacle == "few clicks":
        yield _build_table(group, rows, "What was tried", {"withheld": list(map(format_withheld, rows))})
    elif group.delivery:
        if comparisons := [row.against_baseline for row in rows if row.against_baseline]:
            compared_rows = [row for row in rows if row.against_baseline]
            yield from _iter_baseline_tables(group, compared_rows, f"Against {comparisons[0].against}", comparisons)
        if not comparisons or (group.best is not None and group.has_equal_volume):
            yield _build_delivery_table(group, {})
    else:
        margin_column = _format_margin_column(group, margin)
        yield _build_model_table(group, margin_column if group.by == "ne" else {})
        # If every ad is shown, no setting can change what is delivered.
        if any(row.show_rate != 1 for row in rows):
            yield _build_delivery_table(group, {} if group.by == "ne" else margin_column)
    if not group.delivery:
        costs = {label: [format_count(getattr(row.cost, name)) for row in rows] for name, label in COST_LABELS.items()}
        yield _build_table(group, rows, "What it costs to run", costs, _COST_FOOTNOTE)


def iter_choice_tables(choice: MaxLossChoice, group: ComparisonGroup) -> Iterator[Table]:
    if choice.chosen is not None and (held_out := choice.held_out) and not held_out.too_few_clicks:
        title = f"The choice against {held_out.against}, on the half of the users that did not choose"
        yield from _iter_baseline_tables(group, [group.standings[choice.chosen]], title, [held_out])
    order = sorted(range(len(choice.trials)), key=lambda index: get_relative_withheld_share(choice.trials[index]))
    trials = [choice.trials[index] for index in order]
    columns = {"withheld": list(map(format_withheld, trials))}
    columns |= _format_changes(trials, *reversed(phrases.pair_objective(group.by, trials[0])))
    columns[""] = ["chosen" if index == choice.chosen else "" for index in order]
    title = f"Every setting against {trials[0].against}, on the half that chose"
    yield _build_table(group, [group.standings[index] for index in order], title, columns)


def _build_table(group: ComparisonGroup, rows: Rows, title: str, columns: Columns, *footnotes: str) -> Table:
    """Prepend a column for each varied setting to `columns`."""
    names = list(group.standings[0].vary)
    settings = ([row.vary[name] for row in rows] for name in names)
    headers = [*(name.removeprefix("policy.") for name in names), *columns]
    title = f"{title}, with {format_settings(group.given)}" if group.given else title
    return Table(headers, list(zip(*settings, *columns.values(), strict=True)), footnotes, len(names), title)


def _format_changes(comparisons: Sequence[Comparison | None], *objectives: Objective) -> Columns:
    metrics = (METRICS[objective] for objective in objectives)
    return {f"{metric.label} change": format_change_column(metric, comparisons, "few clicks") for metric in metrics}


def _iter_baseline_tables(group: ComparisonGroup, rows: Rows, title: str, changes: list[Comparison]) -> Iterator[Table]:
    """Yield the changes in CTR and in its cost against the baseline, and then the amounts of money."""
    cost_metric = select_cost_metric(*changes)
    columns = {"withheld": list(map(format_withheld, changes))} | _format_changes(changes, "ctr", cost_metric)
    yield _build_table(group, rows, title, columns)
    if cost_metric == "revenue":
        revenues = [None if row.too_few_clicks else row.revenue_per_day for row in changes]
        replacements = [None if row.too_few_clicks else row.replacement_value for row in changes]
        columns = _format_changes(changes, "clicks")
        columns["revenue a day"] = [format_estimate(amount, format_signed_money) for amount in revenues]
        columns["replacement"] = [format_money(amount.value if amount else None) for amount in replacements]
        yield _build_table(group, rows, "In clicks and money", columns, _MONEY_FOOTNOTE)


def _format_changes_from_best(group: ComparisonGroup, *objectives: Objective) -> Columns:
    if group.best is None:
        return {}
    columns = _format_changes([row.against_best for row in group.standings], *objectives)
    for cells in columns.values():
        cells[group.best] = "reference"
    return columns


def _describe_reference(group: ComparisonGroup) -> list[str]:
    footnote = f"Changes are against the reference, the setting with {SUPERLATIVES[group.by]}."
    return [] if group.best is None else [footnote]


def _build_model_table(group: ComparisonGroup, margin_column: Columns) -> Table:
    rows = group.standings
    columns = {"NE": [format_number(row.ne) for row in rows]} | _format_changes_from_best(group, "ne")
    columns["calibration"] = [format_number(row.calibration, 3) for row in rows]
    columns["coverage"] = [format_share(row.coverage) for row in rows]
    return _build_table(group, rows, "The model", columns | margin_column, *_describe_reference(group))


def _build_delivery_table(group: ComparisonGroup, margin_column: Columns) -> Table:
    rows = group.standings
    title, footnotes = ("Against each other", _describe_reference(group)) if group.delivery else ("The ads", [])
    if not group.has_equal_volume:
        footnotes.append("Volumes differ, and showing fewer ads can raise CTR by itself.")
    objectives: list[Objective] = ["ctr", select_cost_metric(*(row.against_best for row in rows))]
    if group.by != "ne" or group.delivery:  # otherwise the model table has it
        objectives.append(group.by)
    columns = {"withheld": list(map(format_withheld, rows)), "CTR": [format_share(row.ctr) for row in rows]}
    columns |= _format_changes_from_best(group, *objectives) | margin_column
    return _build_table(group, rows, title, columns, *footnotes)


def _format_margin_column(group: ComparisonGroup, margin: float) -> Columns:
    if group.cheapest is None:
        return {}
    cells = []
    for row in group.standings:
        is_undefined = row.margin_status and not get_reportable_change(group.by, row.against_best)
        cells.append(MISSING if is_undefined else _MARGIN_LABELS[row.margin_status])
    cells[group.cheapest] = "chosen, straddles" if cells[group.cheapest] == "straddles" else "chosen"
    return {f"{format_percent(margin)} margin": cells}
