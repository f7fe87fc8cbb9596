"""Log options as keywords and as flags, and the migration of prepared logs."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from replay.cli.flags import open_log
from replay.logs import prepare, read_log
from simulator.errors import InputError
from tests.logs.sample import assert_same_rows, make_sample, make_traffic


def test_importing_the_options_loads_neither_numpy_nor_arrow():
    script = "import sys, replay.logs.options; assert not {'numpy', 'pyarrow'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_an_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match=r"'column'.*Did you mean columns"):
        read_log(make_sample(), column={"user_id": "site"})


@pytest.mark.parametrize(("keyword", "flag"), [("span", "--span"), ("sampled_by", "--sampled-by")])
def test_a_value_outside_the_choices_is_rejected(keyword, flag):
    with pytest.raises(InputError, match=f"{flag} takes .*, not 'other'"):
        read_log(make_sample(), **{keyword: "other"})


def test_mapping_flags_are_equivalent_to_their_keywords():
    actual = open_log({"log": make_sample(), "columns": ["user_id=slot"], "where": ["site=news,café"]})
    assert_same_rows(actual, read_log(make_sample(), columns={"user_id": "slot"}, where={"site": ["news", "café"]}))


@pytest.mark.parametrize("entries", [["user_id"], ["user_id=slot", "user_id=site"]])
def test_a_malformed_or_repeated_entry_is_rejected(entries):
    with pytest.raises(InputError, match="write --column ROLE=NAME, once for each role"):
        open_log({"log": make_sample(), "columns": entries})


def write_prepared_log(log, path, **metadata_changes):
    prepare(log, path)
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"adreplay"]) | metadata_changes
    pq.write_table(table.replace_schema_metadata({"adreplay": json.dumps(metadata)}), path)
    return path


def test_only_format_1_is_validated_on_load(tmp_path):
    frame = make_traffic(4000)
    log = read_log(frame.assign(click_time=frame.click_time + 3600), click_offset="0")
    assert read_log(write_prepared_log(log, tmp_path / "new.parquet")).summary == log.summary
    with pytest.raises(InputError, match="--click-offset -1h"):
        read_log(write_prepared_log(log, tmp_path / "old.parquet", format=1))


@pytest.mark.parametrize(
    ("version", "log_format", "excluded"), [(1, "avazu", ["leak"]), (1, "native", []), (2, "avazu", [])]
)
def test_format_1_checks_the_default_features_of_a_public_format(tmp_path, version, log_format, excluded):
    frame = make_traffic(4000)
    log = read_log(frame.assign(leak=frame.click_time.notna()), features="site,leak")
    path = write_prepared_log(log, tmp_path / "log.parquet", format=version, log_format=log_format)
    assert list(read_log(path).exclude_leaks().summary.left_out) == excluded
