"""Results that can be rendered, in a notebook or as text, and saved."""

import csv
import io
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self, cast

from pydantic import BaseModel
from rich.console import Console
lazy import pandas as pd

from replay.files import write_files, write_text
from replay.output.page import Page
from replay.output.terminal import print_page
from simulator.errors import InputError
lazy from replay.output.report.page import render_notebook, render_report
lazy from replay.results.run import RunResult

# The page builder of each result class, as strings so that a command imports only its own.
PAGES = {
    "BacktestResult": "replay.output.backtest:build_backtest_page",
    "RunResult": "replay.output.run.page:build_run_page",
    "GateResult": "replay.output.gate:build_gate_page",
    "Inspection": "replay.output.inspection:build_inspection_page",
    "RunDiff": "replay.output.run_diff:build_diff_page",
    "SweepResult": "replay.output.sweep.page:build_sweep_page",
}


def build_result_page(result: BaseModel) -> Page:
    class_name = next(base.__name__ for base in type(result).__mro__ if base.__name__ in PAGES)
    return resolve_name(PAGES[class_name])(result)


OUTPUT_FILE_NAMES = ("result.json", "timeline.csv", "report.html")


class ReportMixin:
    """Adds rendering and saving to a result model. It must precede the model in the list of base classes."""

    @classmethod
    def from_result(cls, result: BaseModel) -> Self:
        return cls(**dict(result))

    def _get_model(self) -> BaseModel:
        return cast(BaseModel, self)

    def _get_timeline_rows(self) -> list[dict[str, Any]] | None:
        """Return the rows of timeline.csv, or None if the result has no timeline."""
        return None

    def _build_page(self) -> Page:
        return build_result_page(self._get_model())

    def to_json(self) -> str:
        """Return what `--json` prints. It is strict JSON: a non-finite number becomes null."""
        return self._get_model().model_dump_json(indent=2) + "\n"

    def save(self, folder: str | PathLike[str], command: str | None = None) -> None:
        """Write what `--out` does. The report quotes `command` as the command that reproduces the run."""
        result_name, timeline_name, report_name = OUTPUT_FILE_NAMES
        files = {result_name: self.to_json()}
        rows = self._get_timeline_rows()
        if rows is not None:
            files[timeline_name] = _format_csv(rows)
        write_files(folder, files)
        try:
            page = render_report(self._build_page(), command)
        except Exception as error:
            Path(folder, report_name).unlink(missing_ok=True)  # remove any stale report
            message = f"{Path(folder, result_name)} is saved, but the report could not be rendered: {error!r}"
            raise InputError(message) from error
        write_text(Path(folder, report_name), page)

    def show(self, console: Console) -> None:
        print_page(self._build_page(), console)

    def __str__(self) -> str:
        """Return the terminal output."""
        text = io.StringIO()
        self.show(Console(file=text, width=80, force_jupyter=False, color_system=None))
        return text.getvalue().rstrip()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._build_page().answer.sentence}>"

    def _repr_html_(self) -> str:
        return render_notebook(self._build_page())


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")):
        return f"'{cell}"
    return cell


def _format_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if rows:
        writer.writerow(map(_escape_formula, rows[0]))
    for row in rows:
        writer.writerow(map(_escape_formula, row.values()))
    return text.getvalue()


class Result(ReportMixin):
    """A run's result. `findings` has every key of `--json`. Tables flatten nested keys, as in `ctr_lift.value`."""

    def __init__(self, findings: RunResult) -> None:
        self.findings = findings

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self.findings == other.findings

    def __repr__(self) -> str:
        return f"Result(arms={list(self.findings.arms)}, impressions={self.findings.log.impressions})"

    @property
    def answer(self) -> str:
        """The sentences that the terminal and the report open with."""
        return str(self._build_page().answer)

    @property
    def arms(self) -> pd.DataFrame:
        table = _to_dataframe(self.findings.arms.values())
        table.insert(0, "arm", list(self.findings.arms))
        return table.set_index(table["arm"].rename(None))

    @property
    def comparisons(self) -> pd.DataFrame:
        return _to_dataframe(self.findings.comparisons)

    @property
    def segments(self) -> pd.DataFrame:
        """A row for each comparison in each segment."""
        segment_keys = {"column", "value", "kind", "opportunities"}
        return _to_dataframe(
            segment.model_dump(include=segment_keys) | comparison.model_dump()
            for segment in self.findings.segments
            for comparison in segment.comparisons
        )

    @property
    def incidents(self) -> pd.DataFrame:
        return _to_dataframe(self.findings.incidents)

    @property
    def timeline(self) -> pd.DataFrame:
        table = _to_dataframe(self.findings.timeline)
        return table.assign(time=pd.to_datetime(table["time"], format="ISO8601"))

    def _get_model(self) -> RunResult:
        return self.findings

    def _get_timeline_rows(self) -> list[dict[str, Any]]:
        return [point.model_dump() for point in self.findings.timeline]


def _to_dataframe(rows: Iterable[BaseModel | dict[str, Any]]) -> pd.DataFrame:
    table = pd.json_normalize([row if isinstance(row, dict) else row.model_dump() for row in rows])
    # A section that is null for one row, like a frozen arm's joiner, leaves an empty column beside its keys.
    return table.drop(columns=[name for name in table if any(other.startswith(f"{name}.") for other in table)])
