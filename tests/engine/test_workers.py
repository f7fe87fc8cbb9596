import os
import signal

import psutil
import pytest

from replay import InputError, Scenario, generate, read_log, run
from replay.runner import execution


@pytest.fixture(scope="module")
def log():
    return read_log(generate(8000, days=3, ctr=0.1))


@pytest.fixture
def force_parallel(monkeypatch):
    """Distribute the arms over three processes, even for a short log."""
    monkeypatch.setattr(execution, "cpu_count", lambda: 3)
    monkeypatch.setattr(execution, "MIN_PARALLEL_ROWS", 0)


def list_workers():
    return [child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())]


@pytest.mark.parametrize("name", ["ads.parquet", "ads.csv"], ids=["read by each", "spooled"])
def test_arms_shared_between_processes_give_the_same_result(name, request, tmp_path):
    generate(8000, out=tmp_path / name, days=3, ctr=0.1)
    log = read_log(tmp_path / name)
    assert log.is_portable == name.endswith("parquet")
    scenario = Scenario(model="lr", by="device", fault="click-outage:start=40h,duration=3h", publish_every="10m")
    serial, seen_workers = run(log, scenario).findings, set()
    request.getfixturevalue("force_parallel")
    assert run(log, scenario, progress=lambda *_: seen_workers.update(list_workers())).findings == serial
    assert seen_workers
    assert not list_workers()


@pytest.mark.usefixtures("force_parallel")
def test_a_worker_that_is_killed_is_an_error_and_not_a_missing_arm(log):
    def kill_workers(completed, _):
        for worker in list_workers() if completed < 4000 else ():
            os.kill(worker.pid, signal.SIGKILL)

    with pytest.raises(InputError, match="A worker process died"):
        run(log, Scenario(model="lr"), progress=kill_workers)


@pytest.mark.usefixtures("force_parallel")
def test_an_interrupted_run_leaves_no_worker(log):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(log, Scenario(model="lr"), progress=raise_interrupt)
    assert not list_workers()


@pytest.mark.usefixtures("force_parallel")
def test_dependent_passes_in_workers_give_the_serial_result_and_complete_progress(log, monkeypatch):
    scenario = Scenario(
        model="lr",
        publish_every="6h",
        policy="backoff:after=3,rest=20m",
        repeats=2,
        arm="short:preset=online,window=1m",
        arms="static,trimmed,online,feedback,short",
    )
    steps, seen_workers = [], set()

    def record_progress(*step):
        steps.append(step)
        seen_workers.update(list_workers())

    parallel = run(log, scenario, progress=record_progress)
    assert seen_workers
    monkeypatch.setattr(execution, "cpu_count", lambda: 1)
    assert parallel == run(log, scenario)
    completed, totals = zip(*steps, strict=True)
    assert list(completed) == sorted(set(completed))
    assert set(totals) == {completed[-1]}
