"""The result of a backtest, as it is stored and printed."""

from typing import Literal

from pydantic import BaseModel

from replay.logs.summary import LogSummary
from replay.metrics.schema import Agreement, Fatigue
from replay.scenario import Scenario


class ExperimentGroup(BaseModel):
    """One group of the A/B test, as logged after the warm-up."""

    value: str
    users: int
    impressions: int
    clicks: int
    revenue: float | None
    start: str
    end: str


class TrafficSplit(BaseModel):
    """The checks of whether the two groups are comparable."""

    column: str
    control: ExperimentGroup
    treatment: ExperimentGroup
    planned_share: float  # the treatment's planned share of the users of both groups
    expected_share: float  # the same, excluding users to whom the replayed policy shows no ad, who are not logged
    balance_p_value: float
    balanced: bool
    users_in_both: int
    separate: bool  # whether `users_in_both` is negligible
    simultaneous: bool  # whether both groups cover the same period

    @property
    def is_valid(self) -> bool:
        return self.balanced and self.separate and self.simultaneous


class BacktestResult(BaseModel):
    format: Literal[1] = 1
    version: str
    scenario: Scenario
    log: LogSummary
    warmup_end: str  # the first scored timestamp
    split: TrafficSplit
    metrics: dict[str, Agreement]
    agrees: bool | None  # jointly, adjusted for multiple comparisons; null if the data is insufficient
    too_few_clicks: bool
    fatigue_corrected: bool
    fatigue: Fatigue | None  # as measured in the control
    notes: list[str]
