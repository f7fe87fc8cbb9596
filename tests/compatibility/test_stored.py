"""Files that each release wrote. All but the simulations were made from `0.1.0/stored/ads.csv.gz`."""

import gzip
import json
from pathlib import Path

import pytest

import replay
from replay import InputError, Scenario, check, read_log, run
from replay.scenario import read_config

FIXTURES = Path(__file__).parent
SOURCE_LOG = FIXTURES / "0.1.0/stored/ads.csv.gz"


def parametrize_paths(pattern):
    """Parametrize `path` over the files of every release that match `pattern`."""
    paths = sorted(FIXTURES.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(FIXTURES).as_posix())


def select_stored_keys(stored, current):
    """Return `current` without the keys that `stored` lacks, at any depth."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return {key: select_stored_keys(stored[key], current[key]) for key in stored if key in current}
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(select_stored_keys, stored, current, strict=True))
    return current


def load_result(compressed_path, directory):
    (directory / "result.json").write_bytes(gzip.decompress(compressed_path.read_bytes()))
    return replay.load(directory)


@parametrize_paths("stored/*.json.gz")
def test_a_result_keeps_every_stored_value_and_can_be_rendered(path, tmp_path):
    result = load_result(path, tmp_path)
    result.save(tmp_path / "saved")
    stored = json.loads((tmp_path / "result.json").read_text())
    assert select_stored_keys(stored, json.loads((tmp_path / "saved/result.json").read_text())) == stored
    assert (tmp_path / "saved/report.html").exists()
    assert str(replay.load(tmp_path / "saved")) == str(result)


@pytest.mark.parametrize(("release", "expected"), [("0.1.0", ("0", "off")), ("0.2.0", ("1h", "on"))])
def test_a_result_keeps_the_defaults_of_its_release(release, expected, tmp_path):
    scenario = load_result(FIXTURES / release / "stored/replay.json.gz", tmp_path).findings.scenario
    assert (scenario.offline_lag, scenario.fatigue_correction) == expected


def test_the_runs_of_a_sweep_of_0_1_0_are_migrated(tmp_path):
    runs = [run.result for run in load_result(FIXTURES / "0.1.0/stored/sweep.json.gz", tmp_path).runs]
    assert {result.scenario.offline_lag for result in runs} == {"0"}
    assert all(arm.features == result.log.features for result in runs for arm in result.arms.values())


@pytest.mark.parametrize("key", ["scenario", "log", "arms"])
@pytest.mark.parametrize("value", [None, [], {"static": 1}])
def test_a_damaged_result_of_0_1_0_is_reported_by_key(key, value, tmp_path):
    stored = json.loads(gzip.decompress((FIXTURES / "0.1.0/stored/replay.json.gz").read_bytes()))
    (tmp_path / "result.json").write_text(json.dumps(stored | {key: value}))
    with pytest.raises(InputError, match=f"is damaged, at {key}"):
        replay.load(tmp_path)


@parametrize_paths("stored/baseline.json")
def test_a_baseline_recognises_its_log_and_keeps_its_metrics(path):
    verdict = check(read_log(SOURCE_LOG), path)
    assert not verdict.problems
    assert {(row.arm, row.metric): row.baseline for row in verdict.checks} == {
        (arm, metric): value
        for arm, metrics in json.loads(path.read_text())["metrics"].items()
        for metric, value in metrics.items()
    }


def test_a_baseline_of_0_2_0_passes():
    assert check(read_log(SOURCE_LOG), FIXTURES / "0.2.0/stored/baseline.json").passed


def test_updating_a_baseline_of_0_1_0_keeps_its_offline_lag_of_zero(tmp_path):
    baseline = (FIXTURES / "0.1.0/stored/baseline.json").copy_into(tmp_path)
    check(read_log(SOURCE_LOG), baseline, update=True)
    assert json.loads(baseline.read_text())["scenario"]["offline_lag"] == "0"


@parametrize_paths("stored/prepared.parquet")
def test_a_prepared_log_replays_like_its_source(path):
    prepared, source = read_log(path), read_log(SOURCE_LOG)
    assert prepared.fingerprint == source.fingerprint
    assert run(prepared, Scenario(model="lr")).findings == run(source, Scenario(model="lr")).findings


@parametrize_paths("examples/**/*.toml")
def test_a_scenario_file_keeps_every_setting(path):
    settings = read_config(path)
    settings.pop("vary", None)
    assert Scenario(**settings).model_fields_set == settings.keys()
