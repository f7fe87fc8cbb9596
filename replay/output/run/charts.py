"""A run's charts. Time series mark faults, guard trips and retrains."""

from collections.abc import Iterable, Iterator
from itertools import cycle

from replay.formats import UNIT_FORMATTERS, format_count, format_plural, format_share, format_timestamp, join_names
from replay.metrics.arms import MIN_CLICKS_PER_POINT, pool_timeline
from replay.output.comparison import build_change_chart, build_change_point, build_delay_chart, format_title
from replay.output.page import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, TEXT_COLOUR, Axis, Chart, Mark, Point
from replay.output.run import tables
from replay.output.run.arms import find_importance_arm, is_rule_arm, label_comparisons
from replay.results import arms
from replay.results.run import Incident, RunResult
from simulator.durations import SECOND, format_approx_duration, format_time, parse_duration

_MAX_FEATURES = 12
_MIN_SAMPLE_SIZE = 30
_MAX_MARKS = 100  # for each type of event
_MAX_SERIES = 7  # the number of distinct colours
_MAX_RETRAINS = 20  # more marks would hide the lines


def iter_change_charts(result: RunResult) -> Iterator[Chart]:
    rows = label_comparisons(result)
    for metric in tables.select_metrics(result):
        points = [
            build_change_point(label, change, suffix=tables.get_volume_marker(comparison))
            for label, comparison in rows.items()
            if not comparison.too_few_clicks and (change := metric.get_change(comparison))
        ]
        yield build_change_chart(format_title(metric), metric.description, points)


def iter_delay_charts(result: RunResult) -> Iterator[Chart]:
    windows = [result.scenario.of(name).window for name, arm in result.arms.items() if arm.joiner]
    if windows and not arms.has_too_few_clicks(result):
        name, arm = next(iter(result.arms.items()))
        clicks = format_plural(arm.clicks, "click")
        caption = f"Of the {name} arm's {clicks}. Those to the right of the window are late."
        if result.log.click_times == "assumed":
            caption += " The log has no click times, so these delays are assumed."
        marks = {f"window: {window}": parse_duration(window) / SECOND for window in windows}
        yield build_delay_chart([(point.seconds, point.share) for point in arm.delay_curve], marks, caption)


def iter_ignored_charts(result: RunResult) -> Iterator[Chart]:
    if arms.has_too_few_clicks(result):
        return
    shares = {name: arm.users_shown_none for name, arm in result.arms.items()}
    unreached = ", ".join(f"{name} {format_share(share)}" for name, share in shares.items() if share) or "none"
    levels = [(level, name) for name, arm in result.arms.items() for level in arm.by_ignored]
    for title, rate_field, count_field, caption in (
        ("Show rate", "show_rate", "opportunities", f"Users who saw no ad at all: {unreached}."),
        ("CTR", "ctr", "clicks", "It falls if users tire, and also if those who ignore ads never click much."),
    ):
        points = []
        for level, name in sorted(levels, key=lambda pair: pair[0].ignored):
            rate, count = getattr(level, rate_field), getattr(level, count_field)
            if count >= _MIN_SAMPLE_SIZE:
                tooltip = {"ignored": level.label, title: format_share(rate), count_field: format_count(count)}
                points.append(Point(level.label, rate, series=name, tooltip=tooltip))
        if len({point.x for point in points}) > 1 and any(point.y != 1 for point in points):
            caption += f" Points with under {_MIN_SAMPLE_SIZE} {count_field} are left out."
            x, y = Axis("ads already ignored in the session", "label"), Axis(title, "share", zero=True)
            yield Chart(f"{title} by ads ignored", caption, x, y, points, colours=_assign_colours(result))


def iter_model_charts(result: RunResult) -> Iterator[Chart]:
    if not arms.has_too_few_clicks(result):
        yield _build_reliability_chart(result)
        yield from _iter_importance_charts(result)


def _build_reliability_chart(result: RunResult) -> Chart:
    max_score = max((row.predicted for arm in result.arms.values() for row in arm.reliability), default=0)
    points = [Point(score, score, series="a perfect model") for score in (0, max_score)]
    colours = {"a perfect model": TEXT_COLOUR}
    for arm, label in _label_models(result).items():
        colours[label] = _assign_colours(result)[arm]
        for row in result.arms[arm].reliability:
            tooltip = {"predicted": format_share(row.predicted), "observed": format_share(row.observed)}
            tooltip["opportunities"] = format_count(row.opportunities)
            points.append(Point(row.predicted, row.observed, series=label, tooltip=tooltip))
    caption = "Each point is a tenth of the opportunities, by score. Those with few clicks scatter by chance."
    x, y = Axis("predicted CTR", "share", zero=True), Axis("observed CTR", "share", zero=True)
    return Chart("Reliability", caption, x, y, points, colours=colours)


def _iter_importance_charts(result: RunResult) -> Iterator[Chart]:
    if not (name := find_importance_arm(result)):
        return
    colours = {"base feature": GREY, "feedback feature": BLUE}
    for measure, axis_title in (("gain", "share of the trees' gain"), ("weight", "share of the LR's weight")):
        shares = [(share, row) for row in result.arms[name].importance if (share := getattr(row, measure))]
        points = []
        for share, row in sorted(shares, key=lambda pair: -pair[0])[:_MAX_FEATURES]:
            series = "feedback feature" if row.feedback else "base feature"
            points.append(Point(share, row.feature, series=series, tooltip={row.feature[:200]: format_share(share)}))
        truncation = f", the top {len(points)} of {len(shares):,}" if len(shares) > len(points) else ""
        caption = f"In the {name} arm's last model{truncation}."
        x, y = Axis(axis_title, "share", zero=True), Axis(unit="label")
        yield Chart(f"Feature importance, by {measure}", caption, x, y, points, "bars", colours=colours)


def iter_timeline_charts(result: RunResult) -> Iterator[Chart]:
    if arms.has_too_few_clicks(result):
        return
    pooled, event_marks = pool_timeline(result.timeline), build_event_marks(result, result.incidents, result.arms)

    def build_chart(key: str, title: str, caption: str, y: Axis, labels: dict[str, str], *levels: float) -> Chart:
        points = []
        for arm, label in list(labels.items())[:_MAX_SERIES]:
            for start_us, values in pooled.metric_values[arm].items():
                start, midpoint = format_time(start_us), format_time(start_us + pooled.span_us // 2)
                tooltip = {"from": format_timestamp(start), y.title: UNIT_FORMATTERS[y.unit](values[key])}
                points.append(Point(midpoint, values[key], series=label, tooltip=tooltip))
        if any(point.y is None for point in points):
            caption += f" Points with under {MIN_CLICKS_PER_POINT} clicks are left out."
        if len(labels) > _MAX_SERIES:
            caption += f" Only the first {_MAX_SERIES} arms are drawn."
        colours = {label: _assign_colours(result)[arm] for arm, label in labels.items()}
        marks = [*event_marks, *(Mark("y", level) for level in levels)]
        return Chart(title, caption, Axis(unit="time"), y, points, marks=marks, colours=colours, wide=True)

    arm_labels, model_labels = {arm: arm for arm in result.arms}, _label_models(result)
    caption = f"Over the ads shown. Each point covers {format_approx_duration(pooled.span_us)}."
    yield build_chart("ctr", "CTR", caption, Axis("CTR", "share"), arm_labels)
    unpaced = [arm for arm in result.arms if is_rule_arm(result, arm) or result.scenario.of(arm).min_score is not None]
    if any(arms.get_withheld_share(result, arm) for arm in unpaced):
        caption = "Under a rule or a floor on the score, volume is an outcome."
        yield build_chart("show_rate", "Show rate", caption, Axis("ads shown", "share"), arm_labels)
    baseline, *treatments = model_labels
    if treatments:
        caption = "On the same impressions, so that their shared noise cancels. Below zero is better."
        labels = {arm: model_labels[arm] for arm in treatments}
        yield build_chart("ne_change", f"NE against {baseline}", caption, Axis("change in NE", "change"), labels, 0)
    else:
        yield build_chart("ne", "NE", "The model's error. Lower is better.", Axis("NE"), model_labels)
    coverages = [f"{format_share(arm.joiner.coverage)} for {name}" for name, arm in result.arms.items() if arm.joiner]
    caveat = f"Late clicks pull it down: coverage is {join_names(coverages)}." if coverages else ""
    y = Axis("predicted / real clicks")
    yield build_chart("calibration", "Calibration", f"1 is right. {caveat}", y, model_labels, 1)


def _label_models(result: RunResult) -> dict[str, str]:
    """Map the first of each group of arms with identical scores to a label that names them all."""
    groups: dict[float | None, list[str]] = {}
    for name, arm in result.arms.items():
        groups.setdefault(arm.log_loss, []).append(name)
    return {names[0]: join_names(names) for names in groups.values()}


def _assign_colours(result: RunResult) -> dict[str, str]:
    """The baseline is grey, and the last arm is blue."""
    baseline, *treatments = result.arms
    return {baseline: GREY} | dict(zip(reversed(treatments), cycle((BLUE, GREEN, ORANGE, PURPLE, SKY, RED))))


def build_event_marks(result: RunResult, incidents: Iterable[Incident], arm_names: Iterable[str]) -> list[Mark]:
    """Return the first seed's events, clipped to the scored period."""
    times = [point.time for point in result.timeline]
    first, last = min(result.warmup_end, *times), max(result.log.end, *times)
    selected, seed = [result.arms[name] for name in arm_names], result.scenario.seed
    faults = {(span.start, span.end) for incident in incidents for span in incident.spans}
    trips = {(trip.at, trip.at) for arm in selected if arm.guard for trip in arm.guard.trips if trip.seed == seed}
    retrains = {(time, time) for arm in selected if arm.training for time in arm.training.retrained_at}
    events = [("fault", faults, ORANGE), ("guard trips", trips, RED)]
    if len(retrains) <= _MAX_RETRAINS:
        events.append(("retrain", retrains, GREY))
    marks = []
    for name, spans, colour in events:
        label = f"{name} (the first {_MAX_MARKS})" if len(spans) >= _MAX_MARKS else name
        for start, end in sorted(spans)[:_MAX_MARKS]:
            if start <= last and end >= first:
                marks.append(Mark("x", max(start, first), min(end, last) if end != start else None, label, colour))
    return marks
