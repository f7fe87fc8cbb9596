"""`run`, `generate`, `simulate`, `backtest` and `inspect`. `sweep` and `check` have their own modules."""

from os import PathLike
from typing import Any, overload

lazy import pyarrow as pa

from replay.api.report import ReportMixin, Result
from replay.results.backtest import BacktestResult
from replay.results.inspection import Inspection
from replay.scenario import Scenario
from simulator.durations import parse_duration
lazy from replay.experiments.backtest import AbTest, backtest_log
lazy from replay.experiments.generate import generate_file, generate_table
lazy from replay.experiments.inspection import inspect_log
lazy from replay.experiments.simulate import simulate_world
lazy from replay.logs import Log
lazy from replay.runner.execution import Progress, replay_log
lazy from simulator.users.world import World


def run(
    log: Log,
    scenario: Scenario | None = None,
    *,
    predictions: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Compare the scenario's arms on a log. `predictions` names a Parquet file for the first seed's scores."""
    return Result(replay_log(log, scenario or Scenario(), predictions=predictions, progress=progress))


@overload
def generate(rows: int, out: None = None, *, seed: int = 0, **world: Any) -> pa.Table: ...
@overload
def generate(rows: int, out: str | PathLike[str], *, seed: int = 0, force: bool = False, **world: Any) -> None: ...
def generate(
    rows: int, out: str | PathLike[str] | None = None, *, seed: int = 0, force: bool = False, **world: Any
) -> pa.Table | None:
    """Return a synthetic log as a table for `read_log`, or write it to the file `out`.

    `world` takes settings such as `ctr=0.02, fatigue=0.7`. An existing file is replaced only with `force`.
    """
    seed = Scenario(seed=seed).seed
    if out is None:
        return generate_table(rows, seed, **world)
    generate_file(out, rows, seed, force=force, **world)
    return None


def simulate(rows: int, scenario: Scenario | None = None, *, progress: Progress | None = None, **world: Any) -> Result:
    """Run the arms against reactive synthetic users. `findings.truth` compares the true changes with replay's."""
    return Result(simulate_world(rows, scenario, World(**world), progress))


class Backtest(ReportMixin, BacktestResult):
    """The result of `backtest`. Its attributes are the keys that `--json` prints."""


def backtest(
    log: Log,
    scenario: Scenario | None = None,
    *,
    bucket: str,
    control: str | int,
    treatment: str | int,
    treatment_share: float = 0.5,
    progress: Progress | None = None,
) -> Backtest:
    """Replay the `control` of the column `bucket` under the scenario, and compare it with `treatment`.

    `treatment_share` is the share of the two buckets' users that the test was designed to assign to the treatment.
    """
    test = AbTest(bucket, str(control), str(treatment), treatment_share)
    return Backtest.from_result(backtest_log(log, scenario or Scenario(), test, progress))


class InspectionReport(ReportMixin, Inspection):
    """How a log was parsed, and its data quality, click delays and user behaviour."""


def inspect(log: Log, scenario: Scenario | None = None) -> InspectionReport:
    """Describe a log. Of the scenario, only `seed` and `session_gap` matter."""
    scenario = scenario or Scenario()
    session_gap_us = parse_duration(scenario.session_gap)
    return InspectionReport.from_result(inspect_log(log, session_gap_us=session_gap_us, seed=scenario.seed))
