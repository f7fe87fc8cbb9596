"""The executor for a Dask cluster.

Workers need no shared disk. Each job is assigned to one worker, which is sent its missing files and keeps them until
the sweep ends. So a worker may join, restart or die at any time, and one that gets no job never gets the log.
"""

import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Condition, Lock
from typing import Any
from uuid import uuid4

from replay.provenance import compute_plugin_digests, get_code_versions
from replay.workers.executor import Job, JobFailure, run_job
from simulator.errors import InputError
from simulator.plugins import PluginSpec
from simulator.specs import LightGbmFile

try:
    from distributed import Client, get_worker
except ImportError:
    raise InputError('--cluster needs Dask. In a clone of adreplay, run: pip install ".[cluster]"') from None

_BLOCK_BYTES = 2**24
_CONNECT_TIMEOUT_SECONDS = 10
_NO_WORKER_SECONDS = 60  # the timeout for a cluster without workers
_MAX_ATTEMPTS = 3  # for a job whose worker dies
_VERSION_ADVICE = "Install the same version of adreplay and its libraries on every worker, and restart it."

# On a worker: the digest that each module had when a sweep first used it, which identifies the imported code.
_loaded_digests: dict[str, str] = {}


class ClusterExecutor:
    slots = 256

    def __init__(self, directory: Path, address: str, plugins: dict[PluginSpec | LightGbmFile, dict[str, str]]) -> None:
        try:
            self._client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address}: {error}. Give the address that `dask scheduler` prints."
            ) from error
        self._directory, self._address, self._plugins = directory, address, plugins
        self._sweep_id = f"adreplay-{uuid4().hex}"
        self._threads = ThreadPoolExecutor(self.slots)
        self._selection_lock, self._worker_released = Lock(), Condition()
        self._job_counts: Counter[str] = Counter()  # running jobs, for each worker that has had any
        self._upload_locks: dict[str, Lock] = defaultdict(Lock)

    def submit(self, job: Job) -> Future[Any]:
        return self._threads.submit(self._run_with_retries, job)

    def _run_with_retries(self, job: Job) -> Any:
        try:
            for _ in range(_MAX_ATTEMPTS):
                with self._acquire_worker() as worker:
                    if (result := self._run_on(worker, job)) is not None:
                        return result
            return JobFailure(f"Workers died on all {_MAX_ATTEMPTS} attempts. They may need more memory.")
        except CancelledError:
            return JobFailure(f"The scheduler at {self._address} was lost, or cancelled the work.")
        except Exception as error:
            return JobFailure(f"The cluster at {self._address} failed: {type(error).__name__}: {error}")

    @contextmanager
    def _acquire_worker(self) -> Iterator[str]:
        """Wait for a worker with a free thread, preferring one that already has the log."""
        with self._selection_lock, self._worker_released:
            last_seen = time.monotonic()
            while True:
                thread_counts = self._client.nthreads()
                if available := [worker for worker, count in thread_counts.items() if self._job_counts[worker] < count]:
                    break
                last_seen = time.monotonic() if thread_counts else last_seen
                if time.monotonic() - last_seen > _NO_WORKER_SECONDS:
                    raise TimeoutError(
                        f"it has had no worker for {_NO_WORKER_SECONDS} s. Start some with `dask worker`."
                    )
                self._worker_released.wait(1)
            worker = max(available, key=self._job_counts.__contains__)
            self._job_counts[worker] += 1
        try:
            yield worker
        finally:
            with self._worker_released:
                self._job_counts[worker] -= 1
                self._worker_released.notify()

    def _run_on(self, worker: str, job: Job) -> Any:
        """Return the result of `job`, or None if `worker` died."""

        def call(function: Any, *arguments: Any) -> Any:
            return self._client.run(function, *arguments, workers=[worker])[worker]

        try:
            try:
                mismatches = call(_find_mismatches, get_code_versions(), self._plugins)
            except Exception as error:  # Dask raises this base class if another release cannot unpickle the call
                raise RuntimeError(f"the version check on {worker} raised {error}. {_VERSION_ADVICE}") from error
            if mismatches:
                names = ", ".join(mismatches)
                return JobFailure(f"The worker at {worker} lacks this machine's version of {names}. {_VERSION_ADVICE}")
            with self._upload_locks[worker]:
                for name in call(_find_missing_files, self._sweep_id, job.files):
                    with (self._directory / name).open("rb") as file:
                        while block := file.read(_BLOCK_BYTES):
                            call(_write_block, self._sweep_id, name, file.tell() - len(block), block, not file.peek(1))
            task = self._client.submit(_run_job, job, self._sweep_id, workers=[worker], pure=False)
            while worker in self._client.nthreads():
                with suppress(TimeoutError):
                    return task.result(timeout=2)
        except Exception:
            if worker in self._client.nthreads():
                raise
        return None

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(_delete_files, self._sweep_id, on_error="ignore")
        self._client.close()
        self._threads.shutdown(cancel_futures=True)


# The rest runs on the workers. Dask passes `dask_worker` to a function that has a parameter of that name.


def _find_mismatches(expected: dict[str, str], plugins: dict[PluginSpec | LightGbmFile, dict[str, str]]) -> list[str]:
    actual = dict(get_code_versions())
    for plugin, digests in plugins.items():
        expected = expected | digests
        # A file is reloaded when it changes, but a module stays as it was first imported.
        for name, digest in compute_plugin_digests(plugin).items():
            actual[name] = digest if Path(name).is_file() else _loaded_digests.setdefault(name, digest)
    return [name for name in expected if actual.get(name) != expected[name]]


def _run_job(job: Job, sweep_id: str) -> Any:
    return run_job(job, Path(get_worker().local_directory, sweep_id))


def _find_missing_files(sweep_id: str, files: list[str], dask_worker: Any) -> list[str]:
    return [name for name in files if not Path(dask_worker.local_directory, sweep_id, name).exists()]


def _write_block(sweep_id: str, name: str, offset: int, block: bytes, is_last: bool, dask_worker: Any) -> None:
    partial_path = Path(dask_worker.local_directory, sweep_id, f"{name}.part")
    partial_path.parent.mkdir(mode=0o700, exist_ok=True)
    with partial_path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(block)
    if is_last:
        partial_path.replace(partial_path.with_name(name))


def _delete_files(sweep_id: str, dask_worker: Any) -> None:
    shutil.rmtree(Path(dask_worker.local_directory, sweep_id), ignore_errors=True)
