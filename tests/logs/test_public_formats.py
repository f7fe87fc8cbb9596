import pytest

from benchmarks.real_logs import DATA_DIRECTORY
from replay.logs import read_log
from simulator.durations import SECOND
from tests.logs.sample import read_impressions, write_csv
from tests.markers import requires_real_logs


def read_text_log(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    return read_log(tmp_path / "log.csv")


def test_avazu_has_hourly_times_long_ids_and_an_anonymous_user_id(tmp_path):
    rows = (f"{10**19 + n},{n % 2},141021{n:02},1005,0,s,a,{'a99f214a' if n else 'd'},i,7\n" for n in range(24))
    log = read_text_log(
        tmp_path, "id,click,hour,C1,banner_pos,site_id,app_id,device_id,device_ip,C21\n" + "".join(rows)
    )
    summary = log.summary
    assert (summary.format, summary.impressions, summary.users, summary.end) == ("avazu", 24, 1, "2014-10-21T23:00:00Z")
    assert summary.features == ["app_id", "banner_pos", "c1", "c21", "device_ip", "site_id", "user_id"]
    assert "whole hours" in summary.notes[0]


@pytest.mark.parametrize(("user", "time"), [("user", "1494137644"), ("userid", "2017-05-07 06:14:04")])
def test_taobao_excludes_its_negated_label_from_the_features(tmp_path, user, time):
    summary = read_text_log(
        tmp_path, f"{user},time_stamp,adgroup_id,pid,nonclk,clk,age_level\n5,{time},1,430_1007,0,1,3"
    ).summary
    assert (summary.format, summary.clicks, summary.start) == ("taobao", 1, "2017-05-07T06:14:04Z")
    assert summary.features == ["adgroup_id", "age_level", "pid", "user_id"]


def test_talkingdata_maps_clicks_to_impressions_and_installs_to_clicks(tmp_path):
    log = read_text_log(
        tmp_path,
        "ip,app,device,os,channel,click_time,attributed_time,is_attributed\n"
        "1,2,3,4,5,2017-11-07 09:30:38,2017-11-07 09:31:00,1\n1,2,3,4,5,2017-11-07 09:40:00,,0\n",
    )
    assert (log.summary.format, read_impressions(log).delay_us.tolist()) == ("talkingdata", [22 * SECOND, 0])


def test_obd_has_no_users_and_excludes_its_propensity_from_the_features(tmp_path):
    log = read_text_log(
        tmp_path,
        ",timestamp,item_id,position,click,propensity_score,user_feature_0,user-item_affinity_0\n"
        "0,2019-11-24 09:00:17.004101+09:00,79,2,0,0.087,81ce,0.0\n",
    )
    assert (log.summary.format, log.summary.users, log.summary.start) == ("obd", 0, "2019-11-24T00:00:17.004101Z")
    assert log.schema.categories == ("item_id", "position", "user_feature_0")
    assert log.schema.numeric == ("user-item_affinity_0",)


@pytest.mark.parametrize("column_count", [22, 24])
def test_ipinyou_joins_the_files_of_any_season_and_skips_conversions(tmp_path, column_count):
    for name, time, log_type in (("imp", "00000", 1), ("clk", "01500", 2), ("conv", "09000", 3)):
        row = ["b1", f"201306061244{time}", log_type, "u1", "Agent 'x'", *range(18), "10,11"]
        write_csv(tmp_path / f"{name}.20130606.txt", row[:column_count], delimiter="\t")
    log = read_log(tmp_path)
    assert (log.summary.format, log.summary.repeat_clicks, read_impressions(log).delay_us.tolist()) == (
        "ipinyou",
        0,
        [1_500_000],
    )
    assert log.schema.categories.count("usertag") == 2 * (column_count == 24)
    assert read_log(tmp_path / "imp*", clicks=tmp_path / "clk*").fingerprint == log.fingerprint


def test_ipinyou_with_a_header_has_labels(tmp_path):
    log = read_text_log(
        tmp_path,
        "click\tweekday\thour\tbidid\ttimestamp\tlogtype\tipinyouid\tpayprice\n1\t4\t0\tb\t20130606000104008\t1\tu\t9",
    )
    assert (log.summary.clicks, log.summary.click_times, log.summary.features) == (1, "assumed", ["user_id"])


@requires_real_logs
def test_the_real_ipinyou_sample_has_the_expected_counts():
    log = read_log(DATA_DIRECTORY / "ipinyou")
    summary, rows = log.summary, read_impressions(log)
    assert (summary.impressions, summary.duplicate_impressions, summary.clicks, summary.early_clicks) == (
        41_999,
        1,
        32,
        2,
    )
    assert summary.clicks + summary.repeat_clicks + summary.orphan_clicks == 9978
    assert [(rows.delay_us[rows.clicked] <= limit * SECOND).sum() for limit in (60, 600)] == [18, 28]


@requires_real_logs
def test_the_real_kuairand_sample_has_the_expected_counts():
    summary = read_log(DATA_DIRECTORY / "kuairand").summary
    assert (summary.impressions, summary.duplicate_impressions, summary.users) == (222_444, 5885, 25_156)
    assert summary.features == ["author_id", "duration_ms", "tab", "tag", "user_id", "video_id"]
