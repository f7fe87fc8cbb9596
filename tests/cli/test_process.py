"""The command as a subprocess: signals, standard output, shadowing modules and lazy imports."""

import json
import os
import signal
import subprocess
import sys

import pytest

from replay.output.progress import COMPILE_NOTICE
from tests.sweeps.fixtures import ROOT, wait_for_stalled_pid, write_policies

LOG_FLAGS = [
    "--log",
    str(ROOT / "examples" / "ads.csv.gz"),
    "--arms",
    "feedback",
    "--model",
    "lr",
    "--publish-every",
    "1d",
]
COMMAND = [sys.executable, "-Pc", "from replay.cli import main; main()"]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([".", str(ROOT)])}
POLICY_SOURCE = "class Mine:\n    def priority(self, wave):\n        return wave.score\n"


def run_adreplay(directory, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": ENVIRONMENT} | options
    return subprocess.run([*COMMAND, *arguments], cwd=directory, text=True, **options)


def test_sigterm_leaves_no_temporary_file(tmp_path):
    (tmp_path / "out").mkdir()
    flags = ["--policy", f"{write_policies(tmp_path)}:Stalls", "--predictions", "out/scores.parquet"]
    with subprocess.Popen([*COMMAND, "replay", *LOG_FLAGS, *flags], cwd=tmp_path, env=ENVIRONMENT) as process:
        try:
            wait_for_stalled_pid(tmp_path)
            assert list((tmp_path / "out").iterdir())
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "arguments", [["--version"], ["--help"], ["inspect", *LOG_FLAGS[:2], "--json"]], ids=lambda arguments: arguments[0]
)
def test_a_full_standard_output_gives_one_error_message(tmp_path, arguments):
    with open("/dev/full", "w") as full_device:
        process = run_adreplay(tmp_path, *arguments, stdout=full_device)
    stderr = process.stderr.removeprefix(f"{COMPILE_NOTICE}\n")
    assert (process.returncode, stderr) == (2, "Error: Cannot write to standard output: No space left on device.\n")


def test_a_closed_standard_output_gives_one_error_message(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    piped = run_adreplay(tmp_path, "--help", stdout=writer)
    os.close(writer)
    assert (piped.returncode, piped.stderr) == (2, "Error: Cannot write to standard output: Broken pipe.\n")
    closed = run_adreplay(tmp_path, "--version", preexec_fn=lambda: os.close(1))
    assert (closed.returncode, closed.stderr.count("\n")) == (2, 1)


def test_shadowing_modules_do_not_break_the_command_or_its_workers(tmp_path):
    for name in ("cli", "policies", "simulator", "mine"):
        (tmp_path / f"{name}.py").write_text(POLICY_SOURCE)
    process = run_adreplay(tmp_path, "sweep", *LOG_FLAGS, "--vary", "policy=policies:Mine,mine:Mine", "--workers", "1")
    assert process.returncode == 0, process.stderr


def test_a_plugin_is_found_in_the_working_directory_and_prints_to_stderr(tmp_path):
    (tmp_path / "mine.py").write_text(f"print('loading')\n{POLICY_SOURCE}")
    flags = ["--policy", "mine:Mine", "--json"]
    process = run_adreplay(tmp_path, "replay", *LOG_FLAGS, *flags, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert json.loads(process.stdout)["scenario"]["policy"] == "mine:Mine"
    assert "loading" in process.stderr


@pytest.mark.parametrize("name", ["policies", "simulator"])
def test_the_python_api_names_a_file_that_shadows_a_package(tmp_path, name):
    (tmp_path / f"{name}.py").write_text(POLICY_SOURCE)
    command = [sys.executable, "-c", "from replay import Scenario"]
    process = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert f"{tmp_path / name}.py hides adreplay's own package" in process.stderr


def get_loaded_modules(script):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    process = subprocess.run([sys.executable, "-c", f"{report}\n{script}"], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return set(process.stderr.split())


def test_help_loads_no_numerical_library():
    modules = get_loaded_modules("sys.argv[1:] = ['replay', '--help']; import replay.cli; replay.cli.main()")
    assert "typer" in modules
    assert modules.isdisjoint({"numba", "numpy", "pandas", "pyarrow"})


def test_a_linear_model_run_loads_no_sweep_gate_or_lightgbm():
    modules = get_loaded_modules(
        "import replay\n"
        "scenario = replay.Scenario(model='lr', arms='static')\n"
        "replay.run(replay.read_log('examples/ads.csv.gz'), scenario)"
    )
    assert "replay.runner.execution" in modules
    assert "lightgbm" not in modules
    assert not [name for name in modules if name.startswith("replay.") and {"sweep", "gate"} & set(name.split("."))]
