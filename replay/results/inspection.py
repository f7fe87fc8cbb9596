"""The result of `inspect`, as `--json` prints it."""

from typing import Literal

from pydantic import BaseModel

from replay.logs.summary import ColumnUsage, LogSummary
from replay.metrics.schema import MIN_CLICKS, Fatigue

MIN_IMPRESSIONS = 30  # for a rate to be reported


class ClickRate(BaseModel):
    """A CTR and its 95% interval, clustered by user. The interval is null if there are too few users."""

    impressions: int
    clicks: int
    ctr: float | None
    low: float | None
    high: float | None

    @property
    def has_enough_impressions(self) -> bool:
        return self.impressions >= MIN_IMPRESSIONS


class TrafficPeriod(ClickRate):
    time: str  # its start, in ISO 8601


class AnalysisLevel(ClickRate):
    label: str


class Analysis(BaseModel):
    """CTR by one of the user's earlier actions in the session. If `levels` is empty, `note` gives the reason."""

    name: Literal["earlier_clicks", "ads_ignored", "time_since_click", "dwell", "ad_types_clicked"]
    title: str
    levels: list[AnalysisLevel]
    note: str | None = None


class Coverage(BaseModel):
    """The share of clicks that a window joins."""

    window_seconds: float
    coverage: float


class DelayCoverage(BaseModel):
    curve: list[Coverage]  # at round windows
    needed: list[Coverage]  # the shortest windows for 90%, 95% and 99%


class Inspection(BaseModel):
    format: Literal[1] = 1
    log: LogSummary  # as `replay` reads it, so without the features that leak
    questions: list[str] = []  # the validation errors that prevent a replay
    columns: list[ColumnUsage]
    overall: ClickRate
    period_seconds: float
    traffic: list[TrafficPeriod]  # periods with no impressions are omitted
    strays: int  # impressions with outlying timestamps, excluded from `traffic`
    delays: DelayCoverage | None  # null with no clicks; they are the assumed ones if `log.click_times` says so
    session_gap_seconds: float
    behaviour: list[Analysis]
    fatigue: Fatigue | None = None

    @property
    def has_enough_clicks(self) -> bool:
        """Whether the log has enough clicks to compare arms and to report rates."""
        return self.log.clicks >= MIN_CLICKS
