"""`check`, the CI gate."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from replay.api.report import ReportMixin
from replay.experiments.gate.verdict import GateResult, run_gate
from replay.files import write_text
from replay.output.gate import format_headline, format_junit, format_markdown
from replay.runner.execution import Progress
from replay.scenario import Scenario
from simulator.errors import InputError
lazy from replay.logs import Log


class Verdict(ReportMixin, GateResult):
    """Truthy if the check passed. Its repr lists the failures, so `assert check(...)` explains itself."""

    @property
    def answer(self) -> str:
        return format_headline(self)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return " ".join([self.answer, *map(str, self.failures)])

    def __str__(self) -> str:
        return "\n".join([self.answer, *(f"  {failure}" for failure in self.failures)])


def check(
    log: Log,
    baseline: str | PathLike[str],
    changes: Mapping[str, Any] | Scenario | None = None,
    *,
    update: bool = False,
    junit: str | PathLike[str] | None = None,
    markdown: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """Replay the baseline's scenario with `changes`, such as `{"window": "5m"}`. A `Scenario` replaces all settings.

    With `update`, write the baseline from this run, keeping the existing baseline's tolerances and limits.
    """
    paths = [Path(file).resolve() for file in (baseline, junit, markdown) if file]
    if len(set(paths)) < len(paths):
        raise InputError("--baseline, --junit and --markdown must each name a file of its own.")
    verdict = Verdict.from_result(run_gate(log, Path(baseline), changes, update, progress))
    for file, format_verdict in (junit, format_junit), (markdown, format_markdown):
        if file:
            write_text(file, format_verdict(verdict))
    return verdict
