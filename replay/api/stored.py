"""`load` and `compare`, which work on stored results."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
lazy import pandas as pd

from replay.api.report import OUTPUT_FILE_NAMES, ReportMixin, Result
from replay.experiments.run_diff import MetricPair, RunDiff, diff_runs
from replay.results.migrations import migrate_result
from replay.results.run import RunResult
from simulator.errors import InputError
lazy from replay.api.experiments import Backtest, InspectionReport
lazy from replay.api.gate import Verdict
lazy from replay.api.sweep import SweepReport

type Run = Result | RunResult | str | PathLike[str]


def load(path: str | PathLike[str]) -> Any:
    """Load a result.json, its directory or saved `--json` output, as the type that its command's function returns."""
    path = Path(path, OUTPUT_FILE_NAMES[0]) if Path(path).is_dir() else Path(path)
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}. Name a result.json, or the --out directory.") from error
    result_type = _detect_result_type(stored)
    if result_type is None:
        raise InputError(f"{path} is not a result of adreplay. Name a result.json, or the --out directory.")
    if stored.get("format", 1) != 1:
        raise InputError(f"{path} has format {stored['format']!r}, which needs a later version of adreplay.")
    migrate_result(stored)
    try:
        result = result_type.model_validate(stored)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"])) or "its top level"
        raise InputError(f"{path} is damaged, at {location}: {details['msg']}.") from error
    except LookupError as error:  # raised while the decisions are computed
        raise InputError(f"{path} is damaged: it refers to a run or a setting that it does not contain.") from error
    return Result(result) if isinstance(result, RunResult) else result


def _detect_result_type(stored: Any) -> type[BaseModel] | None:
    """Identify a stored result by a key that only its type has."""
    match stored:
        case {"timeline": _}:
            return RunResult
        case {"runs": _}:
            return SweepReport
        case {"checks": _}:
            return Verdict
        case {"behaviour": _}:
            return InspectionReport
        case {"split": _}:
            return Backtest
    return None


class RunDiffReport(ReportMixin, RunDiff):
    @property
    def table(self) -> pd.DataFrame:
        """A row for each arm and metric, with the columns `a`, `b` and `change`."""
        rows = [pair.model_dump() for pair in self.metrics]
        return pd.DataFrame(rows, columns=list(MetricPair.model_fields)).set_index(["arm", "metric"])


def compare(a: Run, b: Run) -> RunDiffReport:
    """Return the settings in which two runs differ, and each arm's metrics in both. `a` and `b` may be paths."""
    return RunDiffReport.from_result(diff_runs(_resolve_run(a), _resolve_run(b)))


def _resolve_run(run: Run) -> RunResult:
    result = load(run) if isinstance(run, str | PathLike) else run
    if not isinstance(result, Result | RunResult):
        raise InputError(
            f"compare takes the results of run or simulate, not a {type(result).__name__}. "
            "For one run of a sweep, give its runs[i].result."
        )
    return result.findings if isinstance(result, Result) else result
