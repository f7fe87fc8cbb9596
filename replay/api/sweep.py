"""`sweep` and its result type."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from replay.api.report import ReportMixin
from replay.experiments.sweep.execution import sweep_log
from replay.experiments.sweep.schema import SweepResult
from replay.experiments.sweep.selection import SelectionCriteria
from replay.output.sweep.answer import add_sentences
from replay.runner.execution import Progress
from replay.scenario import Scenario
lazy from replay.logs import Log


class SweepReport(ReportMixin, SweepResult):
    def _get_timeline_rows(self) -> list[dict[str, Any]]:
        return [run.vary | point.model_dump() for run in self.runs for point in run.result.timeline]


def sweep(
    log: Log,
    vary: Mapping[str, Any],
    scenario: Scenario | None = None,
    *,
    margin: float | str = 0.001,
    objective: str | None = None,
    max_loss: float | str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    out: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> SweepReport:
    """Run `scenario` with each combination of `vary`, as in `{"window": ["1m", "10m"], "seed": range(3)}`.

    It selects the cheapest setting whose `objective` is within `margin` of the best or, with `max_loss` such as `"1%"`,
    the one that shows the fewest ads within that loss. Each completed run is saved in the directory `out`, from which
    a later sweep resumes. Failed runs are listed in `failures`.
    """
    criteria = SelectionCriteria.parse(margin, objective, max_loss, log.schema.has_value)
    base = scenario or Scenario()
    result = sweep_log(log, vary, base, criteria, workers=workers, cluster=cluster, out=out, progress=progress)
    return SweepReport.from_result(add_sentences(result))
