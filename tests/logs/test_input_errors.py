"""Invalid input raises an error that gives the location, the cause and the remedy."""

import errno
import gzip
import json
import tempfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.logs import prepare, read_log
from replay.logs.sources import source
from simulator.errors import InputError
from tests.logs.sample import make_sample

EPOCH = 1_700_000_000
CSV = make_sample().to_csv(index=False).encode()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no impressions in .*log"),
        ("timestamp,clicked\n", {}, "no impressions in .*log"),
        ("when,clicked\n1,0", {}, "no time column. Its columns are: when, clicked.\n.*--column timestamp="),
        ("timestamp,site\n1,0", {}, "no clicks"),
        ("time,ts,clicked\n1,1,0", {}, "either time or ts .*--column timestamp=time"),
        ("timestamp,clicked,Site,site\n1,0,a,b", {}, "2 columns named 'site'"),
        (f"Title\ntimestamp,clicked\n{EPOCH},0\n\n{EPOCH},2", {}, "line 5, column clicked: '2' is not a label"),
        (f"timestamp,clicked\n{EPOCH},0\n{EPOCH},", {}, "line 3, column clicked: an empty value is not a label"),
        (f"timestamp,clicked\n{EPOCH},0\n{EPOCH},-1\n{EPOCH},1", {}, "line 3.*third label"),
        (f"timestamp,clicked\n{EPOCH},0\n,1", {}, "line 3, column timestamp: an empty value is not a time"),
        ("timestamp,clicked\n2025-02-28,0\n2025-02-30,0", {}, "line 3.*'2025-02-30' is not a time"),
        ("timestamp,clicked\n2025-02-28,0\nTotal,1", {}, "line 3.*'Total' is not a time"),
        ("timestamp,clicked\n03/04/2025 10:00,0", {}, "line 2.*'03/04/2025 10:00' may have the day.*--time-format"),
        ("timestamp,clicked\n13/04/2025,0\n04/13/2025,0", {}, "line 3.*is not a time"),
        ("timestamp,clicked\n2025030412,0", {}, "date and hour, or epoch seconds"),
        ("timestamp,clicked\n45720.5,0", {}, "--time-format excel"),
        ("timestamp,clicked\n0,0\n300000000,0\n600000000,0", {}, "unit is not known"),
        (f"timestamp,clicked\n{EPOCH},0\n{EPOCH},0\n{EPOCH}000,0", {}, "line 4.*does not fit the column's other times"),
        (
            f"timestamp,clicked\n{EPOCH}000,0\n{EPOCH}000,0\n{EPOCH},0",
            {},
            "line 4.*does not fit the column's other times",
        ),
        ("timestamp,clicked\n0001-01-01,0", {}, "outside the years"),
        (f"timestamp,clicked\n{EPOCH},0\n{EPOCH},0,7\n", {}, "line 3: .* has 3 fields, but the header has 2"),
        (f'timestamp,clicked,site\n{EPOCH},0,"a\n{EPOCH},1,b\n', {}, "line 2: a quote"),
        (f"timestamp,clicked,value\n{EPOCH},0,$1", {}, "line 2, column value: '\\$1' is not a number"),
        (f"timestamp,clicked,age\n{EPOCH},0,1\n{EPOCH},0,old", {"numeric": "age"}, "line 3, column age: 'old'"),
        (f"timestamp\tclicked\tbid\n{EPOCH}\t0\t1,234", {}, "'1,234' the comma may mark.*--decimal"),
        (f"timestamp,clicked,impression_id\n{EPOCH},0,1.23457E+18", {}, "lost digits"),
        (f"timestamp,clicked,impression_id\n{EPOCH},0,a\n{EPOCH},0,", {}, "line 3.*is not an id"),
        (f"timestamp,clicked,click_time\n{EPOCH},1,", {}, "marked in clicked but have no click time"),
        (f"timestamp,clicked,click_time\n{EPOCH},0,{EPOCH}", {}, "line 2.*says that there was no click"),
        (f"timestamp,impression_id,event\n{EPOCH},1,purchase", {}, r"other events are: purchase \(1\).\n.*--events"),
        (f"timestamp,event\n{EPOCH},click", {}, "no impression id"),
        ("timestamp,clicked,request_id\n" + f"{EPOCH},0,1\n" * 99, {}, "98 rows repeat an earlier request_id"),
        (f'{{"ts":{EPOCH},"click":0}}\n\n{{"ts":{EPOCH},"cl', {}, "line 3: not a complete JSON object"),
        (f'[{{"ts":{EPOCH},"click":0}}]', {}, "one JSON array"),
        (f'{{"ts":{EPOCH},"click":0,"tags":{list(range(65))}}}', {}, "limit of 64 values"),
        ("timestamp,clicked," + ",".join(map(str, range(2000))), {}, "limit of 2,000"),
        pytest.param("timestamp,clicked\n" + "x" * 9_000_000, {}, "limit of 4 MB", id="long line"),
        pytest.param(b"PK\x03\x04", {}, "truncated or corrupt", id="truncated zip"),
        pytest.param(CSV.decode().encode("cp1252"), {}, "--encoding", id="cp1252"),
        pytest.param(CSV.decode().encode("utf-16-le"), {}, "--encoding", id="utf-16 without BOM"),
        pytest.param(CSV[:-30], {}, "line 121: .*is not truncated", id="truncated text"),
        pytest.param(gzip.compress(CSV)[:-30], {}, "truncated or corrupt", id="truncated gzip"),
        pytest.param(pa.compress(CSV, "zstd", asbytes=True)[:-30], {}, "truncated or corrupt", id="truncated zstd"),
        pytest.param(make_sample().to_parquet()[:-30], {}, "truncated or corrupt", id="truncated parquet"),
    ],
)
def test_an_invalid_file_is_rejected_with_the_cause(tmp_path, content, options, message):
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read_log(tmp_path / "log", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"user": "site"}}, "not a role. Did you mean user_id"),
        ({"columns": {"user_id": "sight"}}, "no column 'sight'"),
        ({"features": "sites"}, "Did you mean site"),
        ({"features": "click_time"}, "outcome to be predicted"),
        ({"numeric": "user_id"}, "is the user"),
        ({"format": "avazoo"}, "Did you mean avazu"),
        ({"encoding": "hex"}, "--encoding 'hex' is not known"),
        ({"time_format": "days"}, "must be s, ms.*got 'days'"),
        ({"since": "last week"}, "--since 'last week' is not a time"),
        ({"where": {"site": "moon"}}, "No impression .* Values of site include: .*news"),
        ({"events": {"click": "tap"}}, "--column event="),
        ({"columns": {"dwell": "dwell+bid"}}, "only an id"),
        ({"sql": "SELECT sight FROM log"}, "--sql failed"),
        ({"sql": "DROP TABLE log"}, "one SELECT"),
        ({"clicks": pd.DataFrame({"req": [1], "ts": [EPOCH]})}, "no impression id. Its columns are: req, ts"),
        ({"clicks": "no such file"}, "There is no file or directory no such file"),
    ],
)
def test_an_invalid_option_is_rejected_with_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        read_log(make_sample(), **options)


def test_the_line_number_is_correct_after_the_first_block(tmp_path, low_memory):
    (tmp_path / "log").write_text("timestamp,clicked\n" + f"{EPOCH},0\n\n" * 500 + f"{EPOCH},maybe\n")
    with pytest.raises(InputError, match="line 1,002,"):
        read_log(tmp_path / "log")


def test_files_with_different_role_columns_are_rejected(tmp_path):
    make_sample().to_csv(tmp_path / "a.csv")
    make_sample().drop(columns="click_time").to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"b\.csv has no column click_time"):
        read_log(tmp_path)


def test_ids_rounded_by_floating_point_are_rejected():
    with pytest.raises(InputError, match=r"row 1, column user_id: .* lost digits"):
        read_log(make_sample().assign(user_id=2.0**60))


def test_a_file_modified_after_validation_is_rejected(tmp_path):
    make_sample().to_parquet(tmp_path / "log.parquet")
    log = read_log(tmp_path / "log.parquet")
    make_sample(50).to_parquet(tmp_path / "log.parquet")
    with pytest.raises(InputError, match="changed while it was being read"):
        next(log.iter_batches())


def test_a_full_disk_is_reported(monkeypatch, low_memory):
    def raise_disk_full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(source, "TemporaryFile", raise_disk_full)
    with pytest.raises(InputError, match=r"No space left on device.*TMPDIR"):
        next(read_log(make_sample()[::-1]).iter_batches())


def test_temporary_files_have_no_directory_entries(tmp_path, monkeypatch, low_memory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = read_log(make_sample()[::-1])
    assert next(log.iter_batches())
    assert not list(tmp_path.iterdir())


def test_prepare_never_overwrites_its_input(tmp_path):
    make_sample().to_parquet(path := tmp_path / "log.parquet")
    original = path.read_bytes()
    with pytest.raises(InputError, match="would be overwritten"):
        prepare(read_log(path), path)
    assert path.read_bytes() == original


def test_a_log_prepared_by_a_newer_release_is_rejected(tmp_path):
    prepare(read_log(make_sample()), path := tmp_path / "log.parquet")
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"adreplay"]) | {"format": 3}
    pq.write_table(table.replace_schema_metadata({"adreplay": json.dumps(metadata)}), path)
    with pytest.raises(InputError, match="newer adreplay"):
        read_log(path)
