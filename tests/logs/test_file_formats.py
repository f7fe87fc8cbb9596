"""A log reads identically in every file format."""

import bz2
import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.logs import read_log
from tests.logs.sample import assert_reads_as, make_sample, to_labels

FRAME = make_sample()
CSV = FRAME.to_csv(index=False)
HEADER, *LINES = CSV.splitlines()
UNQUOTED = FRAME.assign(site=FRAME.site.str[:1])


def write_file(tmp_path, content, name="log.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def with_times(format_time):
    return FRAME.assign(
        **{
            name: FRAME[name].map(format_time, na_action="ignore").astype(object)
            for name in ("timestamp", "click_time")
        }
    )


TEXTS = {
    "plain": CSV,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": FRAME.assign(bid=FRAME.bid.map("{:,.3f}".format)).to_csv(index=False),
    "byte-order mark": "\ufeff" + CSV,
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "header case and spaces": "\n".join([HEADER.title().replace("_", " ").replace(",", " , "), *LINES]),
    "column aliases": "\n".join(["ts,request_id,uid,clicked_at," + HEADER.split(",", 4)[4], *LINES]),
    "title": "Ad report, by time\nsep=,\n\n" + CSV,
    "empty rows": "\n".join([HEADER, "", *LINES[:9], ",,,,,,,,,", "  ", *LINES[9:], "", ""]),
    "concatenated files": "\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]),
    "saved index": FRAME.to_csv(),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "integers as floats": FRAME.astype({"slot": float, "impression_id": float}).to_csv(index=False),
    "NULL": FRAME.to_csv(index=False, na_rep="NULL"),
    "backslash N": FRAME.to_csv(index=False, na_rep="\\N"),
    "columns reversed": FRAME.iloc[:, ::-1].to_csv(index=False),
    "rows shuffled": FRAME.sample(frac=1, random_state=0).to_csv(index=False),
    "JSON Lines": FRAME.to_json(orient="records", lines=True, date_format="iso"),
    "JSON Lines without nulls": "\n\n".join(
        json.dumps({name: value for name, value in record.items() if value is not None})
        for record in json.loads(FRAME.to_json(orient="records", date_format="iso", date_unit="s"))
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_text_variant_matches_the_frame(tmp_path, name):
    assert_reads_as(write_file(tmp_path, TEXTS[name]), FRAME)


@pytest.mark.parametrize("name", ["plain", "CRLF", "empty rows", "rows shuffled", "JSON Lines without nulls"])
def test_text_in_many_blocks_matches_the_frame(tmp_path, low_memory, name):
    assert_reads_as(write_file(tmp_path, TEXTS[name]), FRAME)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ", "),
        lambda text: text + ",,,,,,,,,\n" + text.split("\n")[0],
    ],
)
def test_unquoted_text_matches_the_frame(tmp_path, transform):
    assert_reads_as(write_file(tmp_path, transform(UNQUOTED.to_csv(index=False))), UNQUOTED)


def test_a_quoted_value_may_contain_a_newline_at_a_block_boundary(tmp_path, low_memory):
    frame = FRAME.assign(site=FRAME.site + "\nsecond line\nthird line")
    assert_reads_as(write_file(tmp_path, frame.to_csv(index=False)), frame)


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lambda data: pa.compress(data, "zstd", asbytes=True)]
)
def test_compression_is_detected_regardless_of_the_file_name(tmp_path, compress):
    data = CSV.encode()
    assert_reads_as(write_file(tmp_path, compress(data[:999]) + compress(data[999:])), FRAME)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_specified_encoding_is_used(tmp_path, encoding):
    assert_reads_as(write_file(tmp_path, CSV.encode(encoding)), FRAME, encoding=encoding)


TIME_FORMATTERS = {
    "s": lambda t: int(t.timestamp()),
    "fractional s": lambda t: f"{t.timestamp():.3f}",
    "ms": lambda t: int(t.timestamp()) * 10**3,
    "us": lambda t: int(t.timestamp()) * 10**6,
    "ns": lambda t: str(int(t.timestamp()) * 10**9),
    "no zone": lambda t: f"{t:%Y-%m-%d %H:%M:%S}",
    "mixed zones": lambda t: (
        f"{t:%Y-%m-%dT%H:%M:%S}"
        if t.second % 3
        else t.tz_convert("Asia/Kolkata" if t.second % 2 else "-08:00").isoformat()
    ),
    "BigQuery": lambda t: f"{t:%Y-%m-%d %H:%M:%S.%f} UTC",
    "nanoseconds": lambda t: f"{t:%Y-%m-%dT%H:%M:%S}.000000000Z",
    "day first": lambda t: f"{t:%d/%m/%Y %H:%M:%S}",
    "month first": lambda t: f"{t.month}/{t.day}/{t:%Y %I:%M:%S %p}",
    "dots": lambda t: f"{t:%d.%m.%Y %H:%M:%S}",
    "month names": lambda t: f"{t:%a, %d %b %Y %H:%M:%S} GMT",
    "digits": lambda t: f"{t:%Y%m%d%H%M%S}",
}


@pytest.mark.parametrize("name", TIME_FORMATTERS)
def test_common_time_formats_are_detected(tmp_path, name):
    assert_reads_as(write_file(tmp_path, with_times(TIME_FORMATTERS[name]).to_csv(index=False)), FRAME)


def test_time_format_parses_other_formats(tmp_path):
    frame = with_times(lambda t: f"{t:%Hh%Mm%Ss %j %Y}")
    assert_reads_as(frame, FRAME, time_format="%Hh%Mm%Ss %j %Y")
    assert_reads_as(with_times(lambda t: t.timestamp() / 86_400 + 25_569), FRAME, time_format="excel")


def test_files_of_one_log_may_differ_in_format_and_in_unit_of_time(tmp_path):
    with_times(TIME_FORMATTERS["ms"])[:40].to_csv(tmp_path / "c.csv", index=False)
    with_times(TIME_FORMATTERS["s"])[40:80].to_json(tmp_path / "b.jsonl", orient="records", lines=True)
    FRAME[80:].to_parquet(tmp_path / "a.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("# Our log")
    for source in (tmp_path, f"{tmp_path}/*", [tmp_path / "b.jsonl", tmp_path]):
        assert_reads_as(source, FRAME)


def test_partition_columns_are_restored_from_directory_names(tmp_path):
    pq.write_to_dataset(pa.Table.from_pandas(FRAME), tmp_path, partition_cols=["site", "slot"])
    assert_reads_as(tmp_path, FRAME)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.astype({"site": "category", "user_id": "category", "slot": "category", "bid": "float32"}),
        FRAME.astype({"slot": "string", "impression_id": "uint64", "bid": "string"}),
        FRAME.assign(dwell=pd.to_timedelta(FRAME.dwell, unit="s"), timestamp=FRAME.timestamp.dt.tz_convert("Japan")),
        FRAME.rename(columns={"dwell": "dwell_ms"}).assign(dwell_ms=FRAME.dwell * 1000),
        FRAME.set_index("timestamp"),
    ],
)
def test_frame_and_parquet_column_types_do_not_change_the_log(tmp_path, frame):
    frame.to_parquet(tmp_path / "log.parquet", row_group_size=50)
    assert_reads_as(frame, FRAME)
    assert_reads_as(tmp_path / "log.parquet", FRAME)


def test_editing_a_frame_does_not_change_a_log_that_was_read_from_it():
    frame = FRAME.copy()
    log = read_log(frame)
    frame.loc[:, "bid"] = 0.5
    assert log.fingerprint == read_log(FRAME).fingerprint


@pytest.mark.parametrize(
    ("negative", "positive"), [("false", "TRUE"), ("No", "yes"), ("0.0", "1.0"), ("-1", "1"), (False, True)]
)
def test_all_label_representations_are_equivalent(tmp_path, negative, positive):
    expected = to_labels(FRAME)
    frame = expected.assign(clicked=np.where(expected.clicked, positive, negative))
    assert_reads_as(frame, expected)
    assert_reads_as(write_file(tmp_path, frame.to_csv(index=False)), expected)


@pytest.mark.parametrize(("last_value", "quantities"), [(0.5, ["bid", "late"]), ("x", ["bid"]), ("007", ["bid"])])
def test_a_type_first_seen_in_the_last_row_applies_to_the_whole_column(tmp_path, low_memory, last_value, quantities):
    frame = FRAME.assign(late=[*range(len(FRAME) - 1), last_value])
    path = write_file(tmp_path, frame.to_csv(index=False))
    assert read_log(path).summary.quantities == quantities
    assert_reads_as(path, frame[::-1])


def test_lists_are_equivalent_as_text_and_as_arrays(tmp_path):
    tags = [[1, 2, 30][: row % 4] for row in range(len(FRAME))]
    frame = FRAME.assign(tags=tags)
    assert read_log(frame).schema.categories.count("tags") == 3
    assert_reads_as(write_file(tmp_path, frame.to_csv(index=False)), frame)
    assert_reads_as(write_file(tmp_path, frame.to_json(orient="records", lines=True, date_format="iso")), frame)
    for separator in ",|":
        delimited = FRAME.assign(tags=[separator.join(map(str, row_tags[::-1])) for row_tags in tags])
        assert_reads_as(write_file(tmp_path, delimited.to_csv(index=False, sep=";")), frame, lists="tags")


def test_nested_records_become_columns(tmp_path):
    frame = FRAME.assign(device=[{"os": f"os{row % 3}"} for row in range(len(FRAME))])
    flat = FRAME.assign(**{"device.os": [f"os{row % 3}" for row in range(len(FRAME))]})
    frame.to_parquet(tmp_path / "log.parquet")
    assert_reads_as(tmp_path / "log.parquet", flat)
    assert_reads_as(write_file(tmp_path, frame.to_json(orient="records", lines=True, date_format="iso")), flat)


def test_names_with_quotes_or_sql_are_not_interpreted(tmp_path):
    frame = FRAME.rename(columns={"site": 'x"; drop table log; --', "slot": "[red]*'"})
    path = write_file(tmp_path, frame.to_csv(index=False), "it's [1]; select *.csv")
    assert_reads_as(path, frame)
    assert "[red]*'" in read_log(path).summary.features


def test_a_json_lines_file_without_clicks_may_omit_the_click_time(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"timestamp": 1700000000, "click_time": 1700000005}\n')
    (tmp_path / "b.jsonl").write_text('{"timestamp": 1700000060}\n')
    summary = read_log(tmp_path).summary
    assert (summary.impressions, summary.clicks) == (2, 1)
