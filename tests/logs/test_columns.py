import numpy as np
import pyarrow as pa
import pytest

from replay.logs import read_log
from replay.logs.prepared import prepare
from simulator.errors import InputError
from tests.logs.sample import make_sample, read_impressions

RAW_COLUMNS = ["Site", "slot", "bid", "uid", "value", "ad_type", "impression_id"]


def make_export():
    return make_sample().rename(columns={"user_id": "uid"}).assign(bid=lambda rows: rows.bid + 1e-9)


@pytest.mark.parametrize("source_format", ["frame", "csv", "parquet"])
def test_raw_columns_have_the_original_values_in_batch_order(source_format, tmp_path):
    source = frame = make_export().sample(frac=1, random_state=0)
    if source_format != "frame":
        getattr(frame, f"to_{source_format}")(source := tmp_path / f"log.{source_format}")
    raw = pa.concat_tables(batch.raw for batch in read_log(source).with_columns(raw=RAW_COLUMNS).iter_batches(50))
    expected = pa.Table.from_pandas(frame.sort_values(["timestamp", "impression_id"]))
    assert raw.to_pydict() == {name: expected[name.lower()].to_pylist() for name in RAW_COLUMNS}


@pytest.mark.parametrize("texts", [["None", "NA", "DE ", None], ["NA", "NA", "NA", None]])
def test_raw_text_is_verbatim_in_every_format(texts, tmp_path):
    frame = make_sample(4).assign(timestamp=range(4), click_time=None, site=texts, slot=["1", "NA", "2", None])
    frame.to_csv(tmp_path / "log.csv")
    frame[:2].to_csv(tmp_path / "part1.csv")  # in this file alone, site could be a numeric column with only nulls
    frame[2:].to_csv(tmp_path / "part2.csv")
    prepare(read_log(tmp_path / "log.csv"), tmp_path / "prepared.parquet")
    logs = [read_log(frame), *(read_log(tmp_path / name) for name in ("log.csv", "part*.csv", "prepared.parquet"))]
    assert len({log.fingerprint for log in logs}) == 1
    for log in [*logs, read_log(tmp_path / "log.csv", sql="SELECT * FROM log")]:
        raw = pa.concat_tables(batch.raw for batch in log.with_columns(raw=["site", "slot"]).iter_batches())
        assert raw.to_pydict() == {"site": texts, "slot": [1, None, 2, None]}


def test_a_file_with_only_null_tokens_does_not_make_a_numeric_column_text(tmp_path):
    frame = make_sample(4).assign(timestamp=range(4), click_time=None, slot=["NA", "NA", "1", "2"])
    frame[:2].to_csv(tmp_path / "part1.csv")
    frame[2:].to_csv(tmp_path / "part2.csv")
    batches = read_log(tmp_path / "part*.csv").with_columns(raw=["slot"]).iter_batches()
    assert pa.concat_tables(batch.raw for batch in batches)["slot"].to_pylist() == [None, None, 1, 2]


def test_an_added_feature_changes_neither_the_keys_nor_the_fingerprint():
    log = read_log(make_sample().drop(columns="impression_id"))
    extended = log.with_columns(features=["Ad Type", "value"])
    assert set(extended.schema.categories) - set(log.schema.categories) == {"ad_type"}
    assert extended.schema.numeric == ("bid", "value")
    np.testing.assert_array_equal(read_impressions(extended).key, read_impressions(log).key)
    assert (extended.fingerprint, extended.summary) == (log.fingerprint, log.summary)


def test_compute_fingerprint_matches_reading_with_those_features():
    frame = make_sample().drop(columns="impression_id")
    assert read_log(frame).compute_fingerprint(["site", "value"]) == read_log(frame, features="site,value").fingerprint


def test_outcomes_and_unknown_columns_are_rejected():
    log = read_log(make_export())
    assert {"uid", "user_id", "site", "value"} <= set(log.pre_impression_columns)
    assert not {"click_time", "dwell"} & set(log.pre_impression_columns)
    with pytest.raises(InputError, match="Did you mean site"):
        log.with_columns(raw=["sight"])
    with pytest.raises(InputError, match="outcome"):
        log.with_columns(features=["click_time"])
