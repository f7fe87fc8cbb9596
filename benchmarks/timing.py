"""Whole-process timing, and the generated logs that benchmarks share."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import psutil

ROOT = Path(__file__).resolve().parent.parent
ADREPLAY = [sys.executable, str(ROOT / "cli.py")]
# Generated logs are cached between runs, because the large ones are slow to write.
CACHE_DIRECTORY = Path(os.environ.get("ADREPLAY_BENCH_DIR", Path(tempfile.gettempdir(), "adreplay-bench")))

# Precompile as an install does. Otherwise, with PYTHONDONTWRITEBYTECODE set, timings would include compilation.
for _package in ("policies", "replay", "simulator"):
    compileall.compile_dir(ROOT / _package, quiet=1)


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str
    errors: str


def time_command(command: list[object], repeats: int = 1, env: dict[str, str] | None = None) -> Timing:
    """Return the fastest of `repeats` runs of `command`. Exit if a run fails."""
    return min((_time_once([str(arg) for arg in command], env) for _ in range(repeats)), key=lambda run: run.seconds)


def time_interleaved(commands: dict[str, list[object]], rounds: int) -> dict[str, Timing]:
    """Return each command's fastest run. Runs are interleaved, so that machine noise affects all commands equally."""
    runs = [{name: time_command(command) for name, command in commands.items()} for _ in range(rounds)]
    return {name: min((timings[name] for timings in runs), key=lambda run: run.seconds) for name in commands}


def _time_once(command: list[str], env: dict[str, str] | None) -> Timing:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=os.environ | (env or {}))
        ended = Event()
        with ThreadPoolExecutor(1) as pool:
            peak_bytes = pool.submit(_sample_peak_bytes, psutil.Process(process.pid), ended)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            ended.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()}")
        return Timing(seconds, usage.ru_utime + usage.ru_stime, peak_bytes.result(), output.read(), errors.read())


def _sample_peak_bytes(process: psutil.Process, ended: Event) -> int:
    """Return the peak total RSS of `process` and its children, sampled every 0.1 s until `ended` is set."""
    peak = 0
    while not ended.wait(0.1):
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
    return peak


def generate_log(rows: int, suffix: str = "parquet", **world: object) -> Path:
    """Return the path of a synthetic log, which is written on first use. `world` holds `generate` flags."""
    name = "-".join([str(rows), *(f"{key}={value}" for key, value in world.items())])
    path = CACHE_DIRECTORY / f"{name}.{suffix}"
    if not path.exists():
        flags = [arg for key, value in world.items() for arg in (f"--{key.replace('_', '-')}", value)]
        time_command([*ADREPLAY, "generate", "--rows", rows, "--out", path, *flags])
    return path
