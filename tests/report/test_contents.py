"""Properties of the outputs that can be tested without a browser."""

import csv
import re
from html import unescape

import pytest

from replay import Result
from replay.api.report import build_result_page
from replay.experiments.sweep.combinations import MAX_RUNS
from replay.logs.sources.source import MAX_COLUMNS
from replay.logs.summary import ColumnUsage
from replay.metrics.arms import pool_timeline
from replay.output.report.page import render_report
from replay.results.run import Episode, TripResult
from simulator.durations import HOUR, format_time, parse_time
from tests.report.results import (
    OUTAGE,
    UNSAFE_NAMES,
    render_terminal,
    run_inspection,
    run_replay,
    run_simulation,
    run_sweep,
)

MAX_REPORT_BYTES = 2_000_000


def render_html(result):
    return render_report(build_result_page(result))


def extract_command(result):
    return unescape(re.sub("<.*?>", "", re.search("<pre>(.*)</pre>", render_html(result))[1]))


def test_with_no_command_the_report_gives_the_flags_that_repeat_the_run():
    common_flags = "--model lr --publish-every 1h"
    assert extract_command(run_replay(keep=1)) == f"adreplay replay --log YOUR_LOG {common_flags} --keep 1.0"
    assert extract_command(run_simulation()) == f"adreplay simulate --rows 8000 --ctr 0.15 --fatigue 0.7 {common_flags}"
    assert extract_command(run_sweep("unsafe_names", window="1m,1h")) == (
        f"adreplay sweep --log YOUR_LOG --vary window=1m,1h --arms static,feedback {common_flags} --margin 0.001"
    )


def test_a_pooled_point_aggregates_the_metrics_of_its_spans():
    timeline = [point for point in run_replay().timeline if point.arm == "feedback"]
    pooled = pool_timeline(timeline)
    start_us, metric_values = list(pooled.metric_values["feedback"].items())[1]
    spans = [point for point in timeline if 0 <= parse_time(point.time) - start_us < pooled.span_us]
    assert len(spans) > 1
    assert metric_values["ctr"] == pytest.approx(sum(span.clicks for span in spans) / sum(span.shown for span in spans))
    static = [
        point
        for point in run_replay().timeline
        if point.arm == "static" and point.time in {span.time for span in spans}
    ]
    real_clicks = sum(point.clicks for point in static)
    assert metric_values["calibration"] == pytest.approx(sum(span.predicted_clicks for span in spans) / real_clicks)


def test_the_largest_run_stays_under_two_megabytes():
    result = run_replay(fault=OUTAGE, min_score=0.1)
    times = [format_time(parse_time(result.warmup_end) + hour * HOUR // 2) for hour in range(200)]
    trips = [TripResult(at=time, resumed=time, false_alarm=True, seed=0) for time in times * 20]
    arms = {
        name: arm.model_copy(
            update={
                "log_loss": index,
                "guard": result.arms["online"].guard.model_copy(update={"trips": trips}),
                "training": result.arms["online"].training.model_copy(update={"retrained_at": times}),
            }
        )
        for index, (name, arm) in enumerate(result.arms.items())
    }
    spans = [Episode(start=time, end=time) for time in times]
    point = result.timeline[0].model_copy(update={"calibration": 1 / 3, "predicted_clicks": 1e6 / 7})
    timeline = [point.model_copy(update={"arm": arm, "time": time}) for arm in arms for time in times]
    without = {"spans": spans, "timeline_without": timeline[: len(times)]}
    update = {
        "arms": arms,
        "timeline": timeline,
        "incidents": [result.incidents[0].model_copy(update={"fault": f"{OUTAGE},{n}"} | without) for n in range(99)],
        "log": result.log.model_copy(update={"features": ["<" * 1000] * MAX_COLUMNS}),
    }
    assert len(render_html(result.model_copy(update=update)).encode()) < MAX_REPORT_BYTES


@pytest.mark.parametrize("group_count", [1, 100])
def test_the_largest_sweep_stays_under_two_megabytes_and_reports_its_truncation(group_count):
    result = run_sweep(window="5s,1m,1h", sample_rate="0.1,1")
    [group] = result.contests
    other = next(candidate for candidate in group.standings if candidate.against_best)
    candidates = [
        other.model_copy(update={"vary": {"window": f"{n}s", "fault": OUTAGE, **dict.fromkeys("abcdefgh", "0.001")}})
        for n in range(MAX_RUNS // group_count)
    ]
    curves = run_sweep(keep="0.5,0.9", policy="threshold,random").tradeoff
    largest = {
        "contests": [group.model_copy(update={"standings": candidates})] * group_count,
        "tradeoff": [curve.model_copy(update={"points": curve.points * 250}) for curve in curves],
        "runs": result.runs[:1] * MAX_RUNS,
    }
    page = render_html(result.model_copy(update=largest))
    assert len(page.encode()) < MAX_REPORT_BYTES
    assert ("The first 200 of 1,000 rows" if group_count == 1 else "6 of 100 comparisons") in page


def test_the_widest_log_stays_under_two_megabytes():
    columns = [ColumnUsage(name="<" * 1000, used_as=["feature"], read_as="numbers")] * MAX_COLUMNS
    assert len(render_html(run_inspection().model_copy(update={"columns": columns})).encode()) < MAX_REPORT_BYTES


def test_column_names_are_escaped_in_terminal_output():
    for text in (
        render_terminal(run_replay("unsafe_names")),
        render_terminal(run_inspection("unsafe_names")),
        render_terminal(run_sweep("unsafe_names", window="1m,1h")),
    ):
        assert all(name in " ".join(text.split()) for name in UNSAFE_NAMES[:-1])
        assert r"bell\x07\x1b[2j" in text
        assert not re.search(r"[\x07\x1b]", text)


def test_no_cell_of_a_timeline_is_a_formula(tmp_path):
    Result(run_replay("unsafe_names")).save(tmp_path / "run")
    result = run_sweep("unsafe_names", window="1m,1h")
    runs = [run.model_copy(update={"vary": {"window": "=1+1"}}) for run in result.runs]
    result.model_copy(update={"runs": runs}).save(tmp_path / "sweep")
    run_cells, sweep_cells = (
        {cell for row in csv.reader((tmp_path / name / "timeline.csv").read_text().splitlines()) for cell in row}
        for name in ("run", "sweep")
    )
    assert "'=1+1" in sweep_cells
    assert "feedback" in run_cells
    assert not any(cell.startswith(("=", "+", "@")) for cell in run_cells | sweep_cells)
