"""A real scheduler and two workers, as processes on loopback. The last test kills one of the workers."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from replay import InputError, run, sweep
from tests.sweeps.fixtures import FAST_SCENARIO, ROOT, wait_for_stalled_pid, wait_until, write_policies

distributed = pytest.importorskip("distributed")
cluster = pytest.importorskip("replay.workers.cluster")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    """The scheduler's address, the workers by pid, and their working directory."""
    directory = tmp_path_factory.mktemp("dask")
    scheduler_file = directory / "scheduler.json"
    with ExitStack() as stack:

        def start_process(role, *flags):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOOPBACK, *flags]
            env = os.environ | {"PYTHONPATH": str(ROOT), "DASK_TEMPORARY_DIRECTORY": str(directory)}
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, env=env))
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        workers = [
            start_process("worker", "--scheduler-file", scheduler_file, "--nthreads", "1", "--no-nanny")
            for _ in range(2)
        ]
        address = json.loads(wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text()))["address"]
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, {worker.pid: worker for worker in workers}, directory


def test_a_cluster_gives_the_local_result_and_keeps_no_copy_of_the_log(log, dask_cluster, monkeypatch):
    address, _, directory = dask_cluster
    monkeypatch.setattr(cluster, "_BLOCK_BYTES", 300_000)
    vary, scenario = {"window": "1m,1h", "seed": [0, 1]}, FAST_SCENARIO.having(arms="static,online")
    assert sweep(log, vary, scenario, cluster=address) == sweep(log, vary, scenario, workers=1)
    assert not list(directory.rglob("adreplay-*"))


def test_a_worker_with_different_versions_is_rejected(log, dask_cluster, monkeypatch):
    client_versions = cluster.get_code_versions() | {"numba": "0.1"}
    monkeypatch.setattr(cluster, "get_code_versions", lambda: client_versions)
    result = sweep(log, {"window": "1m,1h"}, FAST_SCENARIO, cluster=dask_cluster[0])
    assert not result.runs
    assert "version of numba" in result.failures[0].error


def test_a_connection_error_names_the_scheduler_address(log, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=f"No Dask scheduler answers at {address}"):
            sweep(log, {"window": "1m"}, FAST_SCENARIO, cluster=address)


def test_killing_a_worker_during_a_job_does_not_change_the_result(log, dask_cluster, tmp_path):
    address, workers, _ = dask_cluster
    scenario = FAST_SCENARIO.having(arms="feedback", policy=f"{write_policies(tmp_path)}:Stalls")
    with ThreadPoolExecutor() as pool:
        future = pool.submit(sweep, log, {"window": "1m,10m,1h"}, scenario, cluster=address)
        workers[wait_for_stalled_pid(tmp_path)].kill()
        result = future.result()
    assert len(result.runs) == 3
    assert [sweep_run.result for sweep_run in result.runs] == [
        run(log, scenario.having(**sweep_run.vary)).findings for sweep_run in result.runs
    ]
