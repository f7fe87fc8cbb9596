import pandas as pd
import pytest

from benchmarks.real_logs import DATA_DIRECTORY
from replay import InputError, Scenario, read_log, run, sweep
from replay.logs import Log
from replay.output.sweep.page import describe_failures
from replay.runner.scheduler import PassJob
from simulator.training.warmup import Warmup
from tests.sweeps.fixtures import FAST_SCENARIO, render_text, write_policies

KUAIRAND = DATA_DIRECTORY / "kuairand"


def record_calls(monkeypatch, owner, name):
    instances, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *args: instances.append(self) or original(self, *args))
    return instances


def test_each_run_equals_a_single_replay_with_one_worker_and_with_two(log):
    base = Scenario(trees=4, publish_every="6h", retrain_every="2d", fault="click-outage:start=2d,duration=6h")
    vary = {"model": ["lr", "gbdt-lr"], "window": ["1m", "1h"]}
    result = sweep(log, vary, base, workers=1)
    assert len(result.runs) == 4
    assert sweep(log, vary, base, workers=2).runs == result.runs
    for sweep_run in result.runs:
        assert sweep_run.result == run(log, base.having(**sweep_run.vary)).findings


def test_assumed_delays_and_other_warmups_equal_single_replays(log_path):
    frame = pd.read_parquet(log_path)
    log = read_log(frame.assign(clicked=frame.pop("click_time").notna()).drop(columns=["click_time"], errors="ignore"))
    result = sweep(log, {"seed": [0, 1], "warmup": ["0", "1d"]}, FAST_SCENARIO, workers=1)
    assert [sweep_run.result for sweep_run in result.runs] == [
        run(log, FAST_SCENARIO.having(**sweep_run.vary)).findings for sweep_run in result.runs
    ]
    assert "cannot be ranked" in result.answer
    assert "Delays are assumed" in render_text(result)


def test_shared_work_is_done_once(log, monkeypatch):
    reads, warmups = record_calls(monkeypatch, Log, "iter_batches"), record_calls(monkeypatch, Warmup, "finish")
    passes = record_calls(monkeypatch, PassJob, "run")
    sweep(log, {"policy": "threshold,random", "window": "1m,1h"}, FAST_SCENARIO.having(arms=Scenario().arms), workers=1)
    assert (len(reads), len(warmups)) == (1, 2)
    assert sum(len(job.specs) for job in passes) == 1 + 1 + 2 + 4  # static, trimmed, online and feedback


def test_a_failed_run_is_reported_and_the_others_are_kept(log, tmp_path, capfd):
    plugin_path = write_policies(tmp_path)
    policies = [f"{plugin_path}:Exits", f"{plugin_path}:Prints", f"{plugin_path}:raise_error", "threshold"]
    result = sweep(log, {"policy": policies}, FAST_SCENARIO.having(arms="feedback"), workers=1)
    assert [sweep_run.vary["policy"] for sweep_run in result.runs] == policies[1::2]
    assert result.runs[0].result.arms == result.runs[1].result.arms
    died, raised = describe_failures(result).splitlines()[1:]
    assert f"policy={plugin_path}:Exits: A worker process died" in died
    assert f"policy={plugin_path}:raise_error" in raised
    assert "[red]broken" in raised
    assert "2 of 4 runs" in result.answer
    assert result.table["error"].notna().sum() == 2
    stdout, stderr = capfd.readouterr()
    assert (stdout, set(stderr.split())) == ("", {"plugin_output"})


def test_a_failed_warmup_fails_only_the_runs_that_use_it(log, monkeypatch):
    original = Warmup.finish
    monkeypatch.setattr(Warmup, "finish", lambda self: original(self) if self._spec.seed else 1 / 0)
    result = sweep(log, {"seed": [0, 1], "window": "1m,1h"}, FAST_SCENARIO, workers=1)
    assert [sweep_run.vary["seed"] for sweep_run in result.runs] == ["1", "1"]
    assert ["ZeroDivisionError" in failure.error for failure in result.failures] == [True, True]


def test_incompatible_values_fail_only_their_own_runs(log):
    result = sweep(log, {"keep": [0.2, 0.8], "explore": [0.1, 0.5], "warmup": "1d,9d"}, FAST_SCENARIO, workers=1)
    assert (len(result.runs), len(result.failures)) == (3, 5)
    assert "part of --keep" in describe_failures(result)
    assert "leaves nothing to score" in describe_failures(result)


@pytest.mark.parametrize("options", [{"margin": -1}, {"margin": float("nan")}, {"workers": 0}])
def test_invalid_options_are_rejected(log, options):
    with pytest.raises(InputError, match=next(iter(options))):
        sweep(log, {"window": "1m"}, FAST_SCENARIO, **options)


@pytest.mark.skipif(not KUAIRAND.exists(), reason="needs the KuaiRand log")
def test_a_real_log_is_swept():
    result = sweep(read_log(KUAIRAND), {"publish-every": "1h,1d,never"}, FAST_SCENARIO, workers=1)
    hourly, _, never = result.table["ne"]
    assert hourly < never < 1
