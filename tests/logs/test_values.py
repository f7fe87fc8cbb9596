import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.logs import read_log
from replay.logs.sources.delimited import split_unquoted
from replay.logs.values.hashing import hash_values
from simulator.durations import SECOND
from tests.logs.sample import START_US, make_sample, read_chunks, read_ids, read_impressions, write_csv


def hash_sites(*values):
    return hash_values(pa.array(values), "site").tolist()


def test_hashes_are_stable_across_releases():
    assert hash_sites("7", "-7", "007", "news", "a text of more than eight bytes, café") == [
        8713760402167536194,
        12045609497618522531,
        14485693676316521969,
        1905550305777822821,
        4876485433338861778,
    ]
    assert (
        read_log(pd.DataFrame({"timestamp": [1.7e9], "clicked": [1], "site": ["a"], "bid": [0.5]})).fingerprint
        == "3d7731ae48e3b03ffbd0fa1041c5d168"
    )


def test_equivalent_representations_have_equal_hashes():
    assert hash_sites("7", " 7 ", "7.0", "7.00") == hash_sites(7) * 4
    assert hash_sites("True", "false") == hash_sites(1, 0)
    assert hash_sites("", "NULL", "NaN", "\\N", None) == [0] * 5
    assert hash_values(pa.array(["a", None, "7"]).dictionary_encode(), "site").tolist() == hash_sites("a", None, "7")


def test_different_values_and_columns_have_different_hashes():
    values = ["7", "07", "-7", "7.", "7.5", "70", "0", "00", "-", "a", "A", "nulls", str(2**64 + 7), str(2**63 + 7)]
    assert len({0, *hash_sites(*values), *hash_values(pa.array(values), "slot").tolist()}) == 2 * len(values) + 1


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_long_ids_and_ids_with_leading_zeros_stay_distinct(tmp_path, suffix):
    ids = [str(2**64 + 1), str(2**64 + 2), str(2**63 + 1), str(2**63 + 2), "1", "01", "001"]
    path = write_csv(
        tmp_path / "log", ["timestamp", "impression_id", "user_id", "clicked"], *([1.7e9, n, n, 0] for n in ids)
    )
    if suffix == "jsonl":
        literals = [f'"{name}"' if name[0] == "0" else name for name in ids]
        path.write_text("".join(f'{{"ts":1.7e9,"impression_id":{n},"uid":{n},"click":0}}\n' for n in literals))
    log = read_log(path)
    assert (log.summary.impressions, log.summary.users, read_ids(log)) == (7, 7, sorted(ids))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.text("019a-. ", max_size=21), min_size=2, max_size=4), min_size=1, max_size=4), st.booleans()
)
def test_split_unquoted_matches_a_naive_split_or_returns_none(rows, crlf):
    block = ("\r\n" if crlf else "\n").join(",".join(row) for row in rows).encode()
    columns = split_unquoted(block, ",", 3)
    if any(len(row) != 3 for row in rows):
        assert columns is None
    else:
        actual = zip(*(column.cast(pa.string()).fill_null("").to_pylist() for column in columns), strict=True)
        assert list(map(list, actual)) == rows


def test_values_are_decoded_exactly(tmp_path):
    path = write_csv(
        tmp_path / "log.csv",
        ["timestamp", "click_time", "user_id", "dwell", "value", "bid", "age"],
        ["2025-03-20T09:30:00.000001Z", "2025-03-20T11:30:05+02:00", "ann", "2.5", "0.25", "1.5", "30"],
        ["2025-03-20T09:30:01Z", "", "", "0", "", "inf", ""],
    )
    log = read_log(path, numeric=["Age"])
    rows = read_impressions(log)
    assert rows.time_us.tolist() == [START_US + 1, START_US + SECOND] == [log.start_us, log.end_us]
    assert (rows.clicked.tolist(), rows.delay_us.tolist()) == ([True, False], [5 * SECOND - 1, 0])
    assert (rows.dwell_us.tolist(), rows.value.tolist(), rows.user[1]) == ([2_500_000, -1], [0.25, 0], 0)
    assert (log.schema.categories, log.schema.numeric) == (("user_id",), ("age", "bid"))
    np.testing.assert_array_equal(rows.numeric, [[30, 1.5], [np.nan, np.nan]])


def test_chunks_have_the_declared_types_and_are_writable():
    rows = next(read_chunks(read_log(make_sample())))
    types = "".join(f"{array.dtype.kind}{array.itemsize} " for array in vars(rows).values())
    assert types == "i8 u8 u8 b1 i8 u8 i8 f8 u8 f4 "
    assert all(array.flags.writeable for array in vars(rows).values())
    assert rows.categories.flags.f_contiguous


def test_a_click_time_of_zero_means_no_click():
    frame = pd.DataFrame({"timestamp": [1.7e9, 1.7e9 + 1, 1.7e9 + 2], "click_time": [0, -1, 1.7e9 + 9]})
    assert read_impressions(read_log(frame)).clicked.tolist() == [False, False, True]


def test_an_outlier_time_is_kept_and_reported():
    frame = pd.DataFrame({"timestamp": [0, *range(1_700_000_000_000, 1_700_000_000_200)], "clicked": 0})
    log = read_log(frame)
    assert (log.start_us, log.get_time_at_rank(1)) == (0, 1_700_000_000 * SECOND)
    assert any("1970-01-01" in note for note in log.summary.notes)


def test_selected_features_may_include_a_role_column():
    log = read_log(make_sample(), features="Site, ad_type,value")
    assert (log.schema.categories, log.schema.numeric) == (("ad_type", "site"), ("value",))
    assert read_log(make_sample(), features=[]).summary.features == []


@pytest.mark.parametrize(
    ("value", "is_numeric"),
    [("-0.5", True), ("1e-3", True), (" 2 ", True), ("NA", True), ("007", False), ("-01", False), ("12e45", False)],
)
def test_a_column_is_numeric_only_if_no_value_looks_like_an_id(value, is_numeric):
    log = read_log(pd.DataFrame({"timestamp": 1.7e9, "clicked": 0, "x": ["0.5", value, "0"]}))
    assert log.summary.quantities == (["x"] if is_numeric else [])


def test_text_in_a_numeric_column_is_reported():
    frame = make_sample().astype({"bid": str})
    frame.loc[50, "bid"] = "#DIV/0!"
    assert read_log(frame).summary.notes[0].startswith("bid has text among its fractions")
