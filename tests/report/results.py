"""Small real results of every type, each computed once."""

import io
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rich.console import Console

from replay import Result, Scenario, backtest, check, compare, generate, inspect, read_log, run, simulate, sweep
from replay.api.report import build_result_page
from replay.output.terminal import print_page
from replay.results.run import RunResult

OUTAGE = "click-outage:start=3d,duration=1d"
RULE = "min-gap:gap=1m"
# The names are misleading on purpose: no output may depend on an arm's name.
CUSTOM_ARMS = ("production:preset=static", "narrow:preset=static,features=device", f"static:policy={RULE}")
UNSAFE_NAMES = ("</script><b/id=injected>", "[red]x[/red]", "=1+1", "a.b['c']", "{{7*7}}", "bell\x07\x1b[2j")


@cache
def get_log(variant="plain"):
    table = generate(8000, seed=3, ctr=0.002 if variant == "sparse" else 0.15, features=len(UNSAFE_NAMES))
    if variant == "unsafe_names":
        table = table.rename_columns([*table.column_names[: -len(UNSAFE_NAMES)], *UNSAFE_NAMES])
    if variant == "scored":
        table = table.append_column("pctr", [np.random.default_rng(0).uniform(0.1, 0.2, len(table))])
    if variant == "unclicked":
        table = table.filter(table["click_time"].is_null())
    if variant == "labelled":
        clicked = table["click_time"].is_valid()
        table = table.drop_columns(["click_time", "dwell", "value"]).append_column("clicked", clicked)
        table = table.append_column("bought", clicked.cast("int8"))
    return read_log(table)


@cache
def run_replay(variant="plain", **settings):
    return run(get_log(variant), Scenario(**{"model": "lr", "publish_every": "1h"} | settings)).findings


@cache
def run_simulation():
    return simulate(8000, Scenario(model="lr", publish_every="1h"), ctr=0.15, fatigue=0.7).findings


@cache
def run_sweep(variant="plain", max_loss=None, **vary):
    scenario = Scenario(model="lr", arms="static,feedback", publish_every="1h")
    return sweep(get_log(variant), vary, scenario, max_loss=max_loss, workers=1)


@cache
def run_inspection(variant="plain"):
    return inspect(get_log(variant))


@cache
def run_gate():
    with TemporaryDirectory() as directory:
        baseline = Path(directory, "baseline.json")
        check(get_log(), baseline, {"model": "lr", "arms": "online", "publish_every": "1h"}, update=True)
        return check(get_log(), baseline, {"window": "1s"})


@cache
def run_backtest():
    table = generate(8000, seed=3, ctr=0.15)
    table = table.append_column("bucket", [table["user_id"].to_numpy() % 2])
    return backtest(read_log(table), Scenario(model="lr", policy=RULE), bucket="bucket", control=0, treatment=1)


RESULT_FACTORIES = {
    "replay": lambda: run_replay(model="gbdt-lr", trees=8),
    "custom arms": lambda: run_replay(arm=CUSTOM_ARMS, by="device"),
    "drill": lambda: run_replay(fault=OUTAGE),
    "too few clicks": lambda: run_replay("sparse", fault=OUTAGE),
    "simulate": run_simulation,
    "sweep": lambda: run_sweep(window="5s,1m,1h", sample_rate="0.1,1"),
    "trade-off": lambda: run_sweep(keep="0.5,0.9", policy="threshold,random"),
    "max loss": lambda: run_sweep(keep="0.5,0.9", max_loss="30%"),
    "failed sweep": lambda: run_sweep(policy="threshold,tests.report.results:create_broken_policy"),
    "inspect": run_inspection,
    "check": run_gate,
    "backtest": run_backtest,
    "compare": lambda: compare(run_replay(), run_replay(fault=OUTAGE)),
}


def to_api_result(result):
    return Result(result) if isinstance(result, RunResult) else result


def create_broken_policy():
    raise RuntimeError(UNSAFE_NAMES[0])


def render_terminal(result):
    """Return the text that is written to a pipe, at 80 columns."""
    console = Console(file=io.StringIO(), width=80, force_terminal=False)
    print_page(build_result_page(result), console)
    return console.file.getvalue()


def render_unwrapped(result):
    """Return the terminal's text without line breaks and padding."""
    return " ".join(render_terminal(result).split())


def get_comparison(result, arm, against):
    return next(row for row in result.comparisons if (row.arm, row.against) == (arm, against))
