"""Files exported by data warehouses and ad servers."""

import io
import lzma
import sys
import zipfile
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from replay.logs import prepare, read_log
from simulator.errors import InputError
from tests.logs.sample import assert_reads_as, assert_same_rows, make_sample, read_impressions, to_labels, write_csv

FRAME = make_sample()
CSV = FRAME.to_csv(index=False).encode()


def make_zip(**files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_feather():
    FRAME.to_feather(buffer := io.BytesIO(), chunksize=50)
    return buffer.getvalue()


CONTENTS = {
    "zip": make_zip(a=FRAME[:50].to_csv(), b=FRAME[50:].to_parquet(), README="Our log", **{"__MACOSX/a": "x"}),
    "xz": lzma.compress(CSV),
    "Arrow": make_feather(),
    "UTF-16": CSV.decode().encode("utf-16"),
}


@pytest.mark.parametrize("name", CONTENTS)
def test_the_format_is_detected_from_the_content_of_a_file_or_stdin(name, tmp_path, monkeypatch):
    (tmp_path / "log").write_bytes(CONTENTS[name])
    assert_reads_as(tmp_path / "log", FRAME)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CONTENTS[name])))
    assert_reads_as("-", FRAME)
    (tmp_path / "log").write_bytes(CONTENTS[name][:-31])
    with pytest.raises(InputError):
        read_log(tmp_path / "log")


def test_an_excel_workbook_is_rejected(tmp_path):
    (tmp_path / "log.xlsx").write_bytes(make_zip(**{"[Content_Types].xml": ""}))
    with pytest.raises(InputError, match="Excel workbook"):
        read_log(tmp_path / "log.xlsx")


def test_adreplay_outputs_and_athena_metadata_are_skipped(tmp_path):
    (tmp_path / "log.csv").write_bytes(CSV)
    prepare(read_log(tmp_path), tmp_path / "prepared.parquet")
    (tmp_path / "out").mkdir()
    for name in ("out/result.json", "baseline.json", "out/timeline.csv", "log.csv.metadata"):
        (tmp_path / name).write_text('{\n  "format": 1\n}')
    scores = FRAME[["impression_id", "timestamp"]].assign(arm="static", score=0.1, shown=True, clicked=True)
    scores.to_parquet(tmp_path / "predictions.parquet")
    assert_same_rows(read_log(tmp_path), read_log(FRAME))


def test_a_prepared_log_of_other_rows_is_read_with_the_rest_of_its_directory(tmp_path):
    FRAME[60:].to_csv(tmp_path / "new.csv")
    prepare(read_log(FRAME[:60]), tmp_path / "old.parquet")
    assert_same_rows(read_log(tmp_path), read_log(FRAME))


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_renamed_click_column_is_resolved_by_alias_or_rejected(suffix, tmp_path):
    def write_files(name):
        for file, rows in (("a", FRAME[:60]), ("b", FRAME[60:].rename(columns={"click_time": name}))):
            text = rows.to_csv() if suffix == "csv" else rows.to_json(orient="records", lines=True, date_format="iso")
            (tmp_path / f"{file}.{suffix}").write_text(text)

    write_files("clicked_at")
    assert_reads_as(tmp_path, FRAME)
    write_files("tapped")
    with pytest.raises(InputError, match=r"no column click_time.*\n.*--sql"):
        read_log(tmp_path)
    sql = "SELECT * EXCLUDE (tapped) REPLACE (coalesce(click_time, tapped) AS click_time) FROM log"
    assert_reads_as(tmp_path, FRAME, sql=sql)


def test_a_feature_is_null_in_files_that_lack_it(tmp_path):
    FRAME[:60].drop(columns="site").to_parquet(tmp_path / "a.parquet")
    FRAME[60:].to_parquet(tmp_path / "b.parquet")
    assert_same_rows(read_log(tmp_path), read_log(FRAME.assign(site=FRAME.site.where(FRAME.index >= 60))))


def test_event_names_are_configurable_and_other_events_are_counted():
    clicks = FRAME.dropna(subset="click_time").assign(timestamp=lambda rows: rows.click_time)
    other_events = pd.DataFrame({"event": ["purchase"] * 3})
    events = pd.concat([FRAME.assign(event="Served"), clicks.assign(event="tap"), other_events]).drop(
        columns="click_time"
    )
    with pytest.raises(InputError, match=r"Served \(120\).*\n.*--events"):
        read_log(events)
    log = read_log(events, events={"impression": "served", "click": ["tap"]})
    assert_same_rows(log, read_log(FRAME))
    assert log.summary.other_events == {"purchase": 3}


def test_timestamps_may_have_a_named_time_zone():
    def format_in_zone(zone):
        return FRAME.timestamp.dt.tz_convert(zone).dt.strftime(f"%Y-%m-%d %H:%M:%S.000 {zone}")

    zoned = format_in_zone("America/Los_Angeles").where(FRAME.index % 2 == 0, format_in_zone("Asia/Kolkata"))
    assert_reads_as(FRAME.assign(timestamp=zoned), FRAME)
    with pytest.raises(InputError, match="clocks changed"):
        read_log(pd.DataFrame({"timestamp": ["2025-11-02 01:30:00 America/New_York"], "clicked": 0}))


def test_decimal_columns_are_read_as_numbers():
    table = pa.Table.from_pandas(to_labels(FRAME))
    for name in ("clicked", "bid", "impression_id"):
        values = pa.array([Decimal(value) for value in table[name].to_pylist()], pa.decimal128(38, 9))
        table = table.set_column(table.column_names.index(name), name, values)
    assert_reads_as(table, to_labels(FRAME))


def test_a_map_is_a_set_of_categories():
    maps = pa.array([[("os", "ios"), ("tier", "2")], None] * 60, pa.map_(pa.string(), pa.string()))
    expected = FRAME.assign(targeting=[["os=ios", "tier=2"], []] * 60)
    assert_reads_as(pa.Table.from_pandas(FRAME).append_column("targeting", maps), expected)


def test_a_quoted_value_may_contain_lines_that_look_like_rows(tmp_path):
    frame = FRAME.assign(site=FRAME.site + "\n" + "a," * 12)
    frame.to_csv(tmp_path / "log.csv", index=False)
    assert_reads_as(tmp_path / "log.csv", frame)


def test_a_header_with_an_empty_cell_is_detected(tmp_path):
    with pytest.raises(InputError, match=r"no time column\. Its columns are: when, tapped"):
        read_log(write_csv(tmp_path / "log.csv", ["", "when", "tapped"], [0, "2025-03-03", 0]))


def test_ipinyou_test_files_use_click_counts_as_labels(tmp_path):
    rows = ([f"b{n}", f"2013060612440000{n}", 1, "u", *range(19), "10,11", n, 0] for n in range(3))
    log = read_log(write_csv(tmp_path / "test.txt", *rows, delimiter="\t")).exclude_leaks()
    assert (read_impressions(log).clicked.tolist(), list(log.summary.left_out)) == ([False, True, True], ["usertag"])


def test_sql_unnests_slates_and_may_read_the_log_twice(tmp_path):
    lines = (
        f'{{"ts": {1_700_000_000 + n}, "device": {{"os": "00{n % 2}"}}, "ads": [{{"click": 1}}, {{"click": 0}}]}}\n'
        for n in range(10)
    )
    (tmp_path / "log.jsonl").write_text("".join(lines))
    query = "SELECT ts, device.os, unnest(ads, recursive := true) FROM log WHERE ts > (SELECT min(ts) FROM log);"
    (tmp_path / "query.sql").write_text(query)
    log = read_log(tmp_path / "log.jsonl", sql=tmp_path / "query.sql").with_columns(raw=["os"])
    assert (log.summary.impressions, log.summary.clicks) == (18, 9)
    assert set(next(log.iter_batches()).raw["os"].to_pylist()) == {"000", "001"}
