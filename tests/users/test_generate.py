import numpy as np
import pandas as pd
import pytest

from replay.experiments.generate import generate_file, generate_table
from simulator.errors import InputError
from simulator.users.world import World


def generate_frame(rows=60_000, **settings):
    log = generate_table(rows, **settings).to_pandas()
    return log.assign(clicked=log.click_time.notna(), delay=(log.click_time - log.timestamp).dt.total_seconds())


@pytest.mark.parametrize("rows", [1, 2, 140_000])
def test_a_log_has_the_requested_rows_with_increasing_timestamps(rows):
    log = generate_frame(rows, days=0.01)
    assert len(log) == log.impression_id.nunique() == log.timestamp.nunique() == rows
    assert log.timestamp.is_monotonic_increasing


def test_the_seed_determines_the_file(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        generate_file(tmp_path / f"{name}.csv.gz", 500, seed)
    a, b, c = ((tmp_path / f"{name}.csv.gz").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("name", ["log.csv", "log.CSV.GZ", "log.parquet"])
def test_every_format_holds_the_same_log(tmp_path, name):
    generate_file(tmp_path / name, 2000, quantities=1)
    if name.endswith("parquet"):
        actual = pd.read_parquet(tmp_path / name)
    else:
        actual = pd.read_csv(tmp_path / name, parse_dates=["timestamp", "click_time"])
    pd.testing.assert_frame_equal(actual, generate_table(2000, quantities=1).to_pandas(), check_dtype=False)


@pytest.mark.parametrize("ctr", [0.005, 0.05, 0.5])
def test_the_ctr_is_close_to_the_requested_value(ctr):
    assert generate_frame(ctr=ctr).clicked.mean() == pytest.approx(ctr, rel=0.15)


@pytest.mark.parametrize("features", [0, 3, 200])
def test_a_log_has_the_requested_feature_count(features):
    assert generate_table(10, features=features, quantities=2).num_columns == 7 + features + 2


def test_traffic_has_a_daily_cycle_and_ads_expire():
    log = generate_frame()
    by_hour = log.timestamp.dt.hour.value_counts()
    assert by_hour[20] > 2.5 * by_hour[8]
    assert log.tail(5000).ad_id.isin(log.head(5000).ad_id).mean() < 0.5


def test_a_ctr_change_scales_clicks_from_its_time_on():
    unchanged, halved = (
        generate_frame(ctr=0.1, bursts=0),
        generate_frame(ctr=0.1, bursts=0, ctr_change=0.5, ctr_change_at="2d"),
    )
    after_change_mask = unchanged.timestamp >= "2026-01-07"
    assert unchanged[~after_change_mask].equals(halved[~after_change_mask])
    assert halved.clicked[after_change_mask].sum() / unchanged.clicked[after_change_mask].sum() == pytest.approx(
        0.5, abs=0.04
    )


def test_delays_follow_their_setting_and_may_depend_on_features():
    plain, spread = (
        generate_frame(ctr=0.3, click_delay="lognormal:median=1m,sigma=1", delay_spread=delay_spread)
        for delay_spread in (0, 1)
    )
    assert plain.delay.median() == pytest.approx(60, rel=0.05)
    plain_sd, spread_sd = (np.log(log.groupby(["device", "placement"]).delay.median()).std() for log in (plain, spread))
    assert plain_sd < 0.15 < 0.5 < spread_sd
    assert plain.dwell.notna().equals(plain.clicked)


@pytest.mark.parametrize(
    ("name", "rows", "settings", "message"),
    [
        ("log.txt", 10, {}, "End the name with"),
        ("log.csv", 0, {}, "--rows must be"),
        ("log.csv", 10, {"ctr": 2}, "--ctr"),
        ("log.csv", 10, {"fatige": 0.1}, "Did you mean fatigue"),
        ("log.csv", 10, {"recovery": "0"}, "--recovery"),
    ],
)
def test_invalid_settings_are_rejected_and_nothing_is_written(tmp_path, name, rows, settings, message):
    with pytest.raises(InputError, match=message):
        generate_file(tmp_path / name, rows, **settings)
    assert not list(tmp_path.iterdir())


def test_a_world_round_trips_through_model_dump():
    world = World(click_delay="90s", recovery="120m")
    assert World(**world.model_dump()) == world


def test_an_existing_file_is_replaced_only_by_force(tmp_path):
    path = tmp_path / "ads.csv"
    path.write_text("a real log")
    with pytest.raises(InputError, match=r"already exists.*--force"):
        generate_file(path, 10)
    assert path.read_text() == "a real log"
    generate_file(path, 10, force=True)
    assert len(pd.read_csv(path)) == 10


def test_the_default_world_generates_stable_rows():
    """Published benchmarks depend on them."""
    log = generate_frame(5000)
    assert (log.clicked.sum(), log.user_id.sum(), log.ad_id.sum(), str(log.timestamp.max())) == (
        109,
        537148,
        1070766,
        "2026-01-12 00:04:47.987426",
    )
