import io

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from replay.experiments.inspection import inspect_log
from replay.logs import read_log
from replay.logs.prepared import prepare
from replay.output.inspection import build_inspection_page, format_window
from replay.output.terminal import print_page
from replay.results.inspection import Inspection
from simulator.durations import MINUTE
from tests.logs.sample import make_sample, to_labels

EPOCH = 1_700_000_000


def inspect_frame(frame):
    log = read_log(frame)
    return inspect_log(log, session_gap_us=30 * MINUTE)


def test_each_analysis_uses_only_events_before_the_impression():
    rows = [(0, 5, "video", 20), (3, None, "video", None), (12, 13, "banner", 200), (100, None, "video", None)]
    rows.append((5000, None, "video", None))
    frame = pd.DataFrame(rows, columns=["timestamp", "click_time", "ad_type", "dwell"]).assign(user_id="ann")
    inspection = inspect_frame(frame.assign(timestamp=frame.timestamp + EPOCH, click_time=frame.click_time + EPOCH))
    assert {
        entry.name: {level.label: (level.impressions, level.clicks) for level in entry.levels}
        for entry in inspection.behaviour
    } == {
        "earlier_clicks": {"0": (3, 1), "1": (1, 1), "2": (1, 0)},
        "ads_ignored": {"0": (2, 1), "1": (3, 1)},
        "time_since_click": {"up to 10s": (1, 1), "1m to 5m": (1, 0)},
        "dwell": {"15s to 30s": (1, 0)},
        "ad_types_clicked": {"none": (3, 1), "one other type": (1, 1), "this type, once": (1, 0)},
    }
    assert inspection.overall.low is None


def test_the_required_window_is_the_shortest_that_reaches_the_coverage():
    delays = inspect_frame(pd.DataFrame({"timestamp": EPOCH, "click_time": EPOCH + np.arange(1, 201)})).delays
    assert [(entry.coverage, entry.window_seconds) for entry in delays.needed] == [(0.9, 180), (0.95, 190), (0.99, 198)]
    assert {entry.window_seconds: entry.coverage for entry in delays.curve}[60] == 0.3
    assert (format_window(180), format_window(181), format_window(0)) == ("3m", "3.1m", "0s")


def test_intervals_widen_if_clicks_are_correlated_within_users():
    users = np.arange(5000) % 100
    frame = pd.DataFrame({"timestamp": EPOCH + np.arange(5000), "clicked": users < 30})
    independent, clustered = inspect_frame(frame).overall, inspect_frame(frame.assign(user_id=users)).overall
    assert independent.high - independent.low == pytest.approx(2 * 1.96 * np.sqrt(0.21 / 5000), rel=0.1)
    assert clustered.high - clustered.low == pytest.approx(2 * 1.96 * np.sqrt(0.21 / 100), rel=0.1)


def test_an_outlier_time_is_excluded_from_the_traffic_histogram():
    inspection = inspect_frame(pd.DataFrame({"timestamp": [0, *(EPOCH + 600 * np.arange(500))], "clicked": 0}))
    assert (inspection.strays, inspection.period_seconds, sum(entry.impressions for entry in inspection.traffic)) == (
        1,
        3600,
        500,
    )
    assert inspection.delays is None


@pytest.mark.parametrize(
    "frame", [make_sample(), to_labels(make_sample()), make_sample()[:1], make_sample().drop(columns=["user_id"])]
)
def test_terminal_output_fits_80_columns_and_escapes_column_names(frame):
    inspection = inspect_frame(frame.rename(columns={"site": "[bold]site\x1b"}))
    console = Console(file=io.StringIO(), width=80)
    print_page(build_inspection_page(Inspection.model_validate_json(inspection.model_dump_json())), console)
    terminal = console.file.getvalue()
    assert "[bold]site\\x1b" in terminal
    assert max(map(len, terminal.splitlines())) <= 80
    assert ("assumed" in terminal) == ("clicked" in frame)


def test_a_prepared_log_reports_the_role_of_a_renamed_column(tmp_path):
    prepare(
        read_log(make_sample().rename(columns={"value": "paid"}), columns={"value": "paid"}), tmp_path / "log.parquet"
    )
    usages = {column.name: column.used_as for column in read_log(tmp_path / "log.parquet").columns}
    assert usages["paid"] == ["value"]
    assert all(usages.values())
