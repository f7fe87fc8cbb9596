import csv
import json
import os
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from replay import read_log, run, sweep
from replay.experiments.sweep import runs
from replay.provenance import compute_plugin_digests, get_code_versions
from simulator.plugins import PluginSpec
from simulator.specs import LightGbmFile
from tests.sweeps.fixtures import FAST_SCENARIO, ROOT, wait_for_stalled_pid, wait_until, write_policies

WINDOWS = {"window": "1m,1h"}


def sweep_and_count_arms(log, output_directory, vary=WINDOWS, scenario=FAST_SCENARIO):
    """Return the sweep's result, and the number of arms that it simulated."""
    steps = []
    return sweep(log, vary, scenario, workers=1, out=output_directory, progress=lambda *step: steps.append(step)), len(
        steps
    )


def test_saved_runs_give_the_same_result_and_only_new_ones_are_run(log, tmp_path):
    assert sweep_and_count_arms(log, tmp_path, {"window": "60s"})[1] == 1
    assert sweep_and_count_arms(log, tmp_path) == (sweep(log, WINDOWS, FAST_SCENARIO, workers=1), 1)
    assert sweep_and_count_arms(log, tmp_path)[1] == 0


def test_a_corrupt_saved_run_is_recomputed(log, tmp_path):
    result, _ = sweep_and_count_arms(log, tmp_path)
    truncated, emptied = (tmp_path / "runs").iterdir()
    truncated.write_bytes(truncated.read_bytes()[:-100])
    emptied.write_bytes(b"")
    assert sweep_and_count_arms(log, tmp_path) == (result, 2)


def test_a_run_is_not_reused_for_another_log_scenario_or_version(log, log_path, tmp_path, monkeypatch):
    sweep_and_count_arms(log, tmp_path)
    frame = pd.read_parquet(log_path)
    labelled = frame.assign(clicked=frame["click_time"].notna()).drop(columns="click_time")
    assert sweep_and_count_arms(read_log(frame.sample(frac=1, random_state=0)), tmp_path)[1] == 0
    frame.loc[9000, "site"] += 1
    other_logs = [read_log(frame), read_log(log_path, features=["site"])]
    other_logs += [read_log(labelled, click_delay=delay) for delay in ("5s", "5m")]
    assert [sweep_and_count_arms(other_log, tmp_path)[1] for other_log in other_logs] == [2, 2, 2, 2]
    assert sweep_and_count_arms(log, tmp_path, scenario=FAST_SCENARIO.having(keep=0.7))[1] == 2
    monkeypatch.setattr(runs, "get_code_versions", lambda: get_code_versions() | {"adreplay": "99"})
    assert sweep_and_count_arms(log, tmp_path)[1] == 2


def test_a_run_is_not_reused_after_a_non_feature_column_changes(log_path, tmp_path):
    frame = pd.read_parquet(log_path)
    scenario = FAST_SCENARIO.having(
        model="column:pctr", arms="feedback", policy="frequency-cap:ads=2,per=1d,by=ad_type"
    )
    logs = [read_log(frame.assign(pctr=score), features=["site"]) for score in (0.1, 0.1, 0.2)]
    assert [sweep_and_count_arms(log, tmp_path, {"policy.ads": 3}, scenario)[1] for log in logs] == [1, 0, 1]


def test_a_run_is_not_reused_once_its_plugin_is_edited(log, tmp_path):
    plugin_path, scenario = write_policies(tmp_path), FAST_SCENARIO.having(arms="feedback")
    vary = {"policy": [f"{plugin_path}:ByScore"]}
    assert [sweep_and_count_arms(log, tmp_path, vary, scenario)[1] for _ in range(2)] == [1, 0]
    plugin_path.write_text(plugin_path.read_text().replace("return wave.score", "return -wave.score"))
    (edited,) = sweep_and_count_arms(log, tmp_path, vary, scenario)[0].runs
    assert edited.result == run(log, scenario.having(**edited.vary)).findings


@pytest.mark.parametrize("plugin", ["outer_part:make", "outer_part.py:make"])
def test_a_plugin_digest_covers_its_imported_modules(tmp_path, monkeypatch, plugin):
    (tmp_path / "outer_part.py").write_text("import json\nfrom inner_part import make")
    (tmp_path / "inner_part.py").write_text("make = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    spec = PluginSpec.parse("model", plugin)
    before = compute_plugin_digests(spec)
    assert compute_plugin_digests(spec) == before
    (tmp_path / "inner_part.py").write_text("make = 2")
    assert compute_plugin_digests(spec) != before


def test_save_writes_every_file_and_escapes_csv_formulas(log, tmp_path):
    result, _ = sweep_and_count_arms(log, tmp_path)
    result.runs[0].vary["window"] = "=1+1"
    result.save(tmp_path)
    stored = json.loads((tmp_path / "result.json").read_text())
    assert (stored["format"], stored["runs"][1]["vary"]) == (1, {"window": "1h"})
    with (tmp_path / "timeline.csv").open() as file:
        assert {row["window"] for row in csv.DictReader(file)} == {"'=1+1", "1h"}
    assert (tmp_path / "report.html").stat().st_size


def test_ctrl_c_leaves_no_process_or_temporary_file_and_the_sweep_resumes(log_path, tmp_path):
    plugin_path, temporary_directory, output_directory = (
        write_policies(tmp_path),
        tmp_path / "scratch",
        tmp_path / "out",
    )
    temporary_directory.mkdir()
    command = [
        sys.executable,
        ROOT / "cli.py",
        "sweep",
        "--log",
        log_path,
        *FAST_SCENARIO.having(arms="feedback").flags(),
    ]
    command += [
        "--vary",
        f"policy=threshold,{plugin_path}:Stalls,{plugin_path}:raise_error",
        "--out",
        output_directory,
        "--json",
    ]
    options = {
        "env": os.environ | {"TMPDIR": str(temporary_directory)},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }

    # If pytest runs in the background, SIGINT is ignored, and the child would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([*command, "--workers", "2"], **options) as process:
        signal.signal(signal.SIGINT, previous_handler)
        try:
            wait_for_stalled_pid(tmp_path)
            (saved,) = wait_until(lambda: list(output_directory.glob("runs/*.npz")))
            children = psutil.Process(process.pid).children(recursive=True)
            workers = [child for child in children if "LokyProcess" in " ".join(child.cmdline())]
        finally:
            process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
    assert process.returncode == 130
    assert b"Traceback" not in stderr
    assert len(workers) == 2
    assert not any(worker.is_running() for worker in workers)
    assert not list(temporary_directory.iterdir())
    assert [file for file in output_directory.rglob("*") if file.is_file()] == [saved]

    modified_ns = saved.stat().st_mtime_ns
    resumed = subprocess.run([*command, "--workers", "1"], **options)
    assert saved.stat().st_mtime_ns == modified_ns
    assert len(json.loads(resumed.stdout)["runs"]) == 2
    assert resumed.returncode == 2
    assert f"policy={plugin_path}:raise_error" in resumed.stderr.decode()


def test_the_digest_of_a_model_file_in_the_home_directory_covers_its_content(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model.txt").write_text("one")
    before = compute_plugin_digests(LightGbmFile("~/model.txt"))
    (tmp_path / "model.txt").write_text("another")
    assert compute_plugin_digests(LightGbmFile("~/model.txt")) != before
