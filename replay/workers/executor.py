"""The job and executor interfaces, and the executor for local processes."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory, gettempdir
from threading import Lock, Thread
from typing import Any, Protocol

lazy import loky

from replay.process import tune_process
from simulator.errors import InputError


class Job(Protocol):
    """A picklable task that reads only `files` from a scratch directory, so that any worker can run it."""

    @property
    def files(self) -> list[str]: ...

    def run(self, directory: Path) -> Any: ...


@dataclass(frozen=True)
class JobFailure:
    error: str


class Executor(Protocol):
    slots: int  # the maximum number of concurrent jobs

    def submit(self, job: Job) -> Future[Any]:
        """Return a future for the result of `run_job`."""
        ...

    def close(self) -> None: ...


def run_job(job: Job, directory: Path) -> Any:
    """Return the result of `job`, or a `JobFailure`: one invalid setting must not abort the other runs."""
    try:
        return job.run(directory)
    except InputError as error:
        return JobFailure(str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return JobFailure(f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})")


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    try:
        with TemporaryDirectory(prefix="adreplay-") as directory:
            yield Path(directory)
    except OSError as error:
        raise InputError(
            f"Cannot write the workers' copy of the log in {gettempdir()}: {error.strerror or error}. "
            "If the disk is full, set TMPDIR to a directory with more free space."
        ) from error


_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # a user's file in the working directory must not shadow a library
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # a worker keeps freed memory for its next job, which is not a leak
}


class ProcessExecutor:
    """Runs each worker in a separate pool, because a pool loses all its jobs when one process is killed.

    Workers start immediately, and call `preload` while the log is being read.
    """

    def __init__(self, directory: Path, worker_count: int, preload: Callable[[], None] | None) -> None:
        self.slots, self._directory, self._preload = worker_count, directory, preload
        self._threads = ThreadPoolExecutor(worker_count)
        self._pools: list[Any] = []
        self._idle_pools: SimpleQueue[Any] = SimpleQueue()
        self._start_lock, self._is_closed = Lock(), False
        for _ in range(worker_count):
            self._start_worker()

    def _start_worker(self) -> None:
        with self._start_lock:
            if not self._is_closed:
                pool = loky.ProcessPoolExecutor(
                    1, initializer=_initialize_worker, initargs=(os.getpid(), self._preload), env=_ENVIRONMENT
                )
                pool.submit(int)
                self._pools.append(pool)
                self._idle_pools.put(pool)

    def submit(self, job: Job) -> Future[Any]:
        return self._threads.submit(self._run_on_worker, job)

    def _run_on_worker(self, job: Job) -> Any:
        pool = self._idle_pools.get_nowait()
        try:
            result = pool.submit(run_job, job, self._directory).result()
        except loky.BrokenProcessPool:
            self._start_worker()
            return JobFailure("A worker process died. If memory ran out, run fewer arms or give fewer --workers.")
        self._idle_pools.put(pool)
        return result

    def close(self) -> None:
        with self._start_lock:
            self._is_closed = True
        for pool in self._pools:
            pool.shutdown(kill_workers=True)
        self._threads.shutdown()


def _initialize_worker(parent_pid: int, preload: Callable[[], None] | None) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(0)  # even during a job, and however the parent exited

    os.setsid()  # Ctrl-C reaches only the parent, which then terminates its workers
    os.dup2(2, 1)  # keep a plug-in's output out of the results
    sys.stdout = sys.stderr
    Thread(target=exit_with_parent, daemon=True).start()
    tune_process()
    if preload:
        preload()
