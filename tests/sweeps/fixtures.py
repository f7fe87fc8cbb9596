"""A fast scenario, faulty plug-ins, and functions that run and poll a sweep."""

import time
from pathlib import Path

from replay import Scenario, sweep

ROOT = Path(__file__).parents[2]
FAST_SCENARIO = Scenario(model="lr", arms="online", publish_every="1h", retrain_every="never")

_PLUGINS = """
import os, pathlib, time

HERE = pathlib.Path(__file__).parent

class ByScore:
    def priority(self, wave):
        return wave.score

class Prints:
    def priority(self, wave):
        print("plugin_output")
        return wave.score

def raise_error():
    raise RuntimeError("[red]broken")

class Exits:
    def priority(self, wave):
        os._exit(3)

class Stalls:
    def priority(self, wave):
        '''The first process to call this writes its pid to `stalled`, and blocks until it is killed.'''
        try:
            (HERE / "lock").mkdir()
        except FileExistsError:
            return wave.score
        (HERE / "pid").write_text(str(os.getpid()))
        (HERE / "pid").rename(HERE / "stalled")
        time.sleep(300)
"""


def write_policies(directory):
    (directory / "plugins.py").write_text(_PLUGINS)
    return directory / "plugins.py"


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(0.05)
    return value


def wait_for_stalled_pid(directory):
    wait_until((directory / "stalled").exists)
    return int((directory / "stalled").read_text())


def render_text(report):
    """Return the terminal text of `report`, with whitespace collapsed."""
    return " ".join(str(report).split())


def run_sweep(log, vary, margin=0.001, objective=None, max_loss=None, **settings):
    return sweep(
        log, vary, FAST_SCENARIO.having(**settings), margin=margin, objective=objective, max_loss=max_loss, workers=1
    )
