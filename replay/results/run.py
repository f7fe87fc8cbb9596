"""The result of a run, as it is stored and printed. Durations are seconds, and times are ISO 8601."""

from typing import Literal, Self

from pydantic import BaseModel, model_validator

from replay.logs.summary import LogSummary
from replay.metrics.schema import ArmMetrics, Comparison, Estimate, Fatigue, Segment, TimelinePoint, Truth
from replay.results.decision import Decision, decide_arms
from replay.scenario import Scenario


class Episode(BaseModel):
    """One episode of a fault, in clock times."""

    start: str
    end: str
    caught: str | None = None  # when the guard stopped the trainer's input
    recovered: str | None = None  # when the arm was learning again, and calibrated as without the fault


class FaultCost(BaseModel):
    """Relative to the same run without the fault, over all scored impressions."""

    clicks_lost: Estimate | None  # real clicks on shown ads; null if the fault changed no delivery decision
    added_log_loss: Estimate | None  # relative
    ads_lost: int  # how many fewer ads were shown
    too_few_clicks: bool


class Incident(BaseModel):
    """The effect of one fault on one arm. Durations are means over episodes and seeds."""

    fault: str
    arm: str
    episodes: int
    spans: list[Episode]  # the first seed's; at most 200
    detected: int  # episodes
    seconds_to_detect: float | None  # from an episode's start
    seconds_to_recover: float | None  # from its end, until the arm learns again and is calibrated as without it
    bad_labels: int
    bad_examples_learned: int
    added_log_loss: float | None  # relative to the same run without this fault
    clicks_lost: int | None  # likewise
    cost: FaultCost | None = None
    verdict: str
    timeline_without: list[TimelinePoint] = []  # this arm in the run without this fault


class JoinerResult(BaseModel):
    joined: int
    late: int
    lost: int
    coverage: float | None  # joined as a share of the arm's clicks
    peak_size: int  # the maximum number of pending impressions
    mean_label_age_seconds: float | None  # from an impression until serving has learned its label


class TripResult(BaseModel):
    at: str
    resumed: str | None
    false_alarm: bool  # no fault explains it
    seed: int


class GuardResult(BaseModel):
    discarded: int
    discarded_share: float  # of the labels sent to the trainer
    false_alarms: int
    trips: list[TripResult]


class TrainingResult(BaseModel):
    publishes: int  # those that had an update
    retrains: int
    rows_trained: int
    retrained_at: list[str]  # when each of the first seed's retrains went live; at most 200


class Importance(BaseModel):
    feature: str
    feedback: bool
    weight: float | None = None  # share of the LR's weight
    gain: float | None = None  # share of the trees' gain


class ArmResult(ArmMetrics):
    joiner: JoinerResult | None
    guard: GuardResult | None
    training: TrainingResult | None
    importance: list[Importance]
    features: list[str]  # the log's features that the arm's model used
    threshold: float | None = None  # a paced arm's converged threshold, in the units of its priority


class RunResult(BaseModel):
    format: Literal[1] = 1
    version: str
    scenario: Scenario
    log: LogSummary
    warmup_end: str  # the first scored timestamp
    arms: dict[str, ArmResult]
    comparisons: list[Comparison]
    decision: Decision | None = None  # for the most promising arm; null if the run has one arm
    other_decisions: list[Decision] = []  # for the other user-defined arms, the most promising first
    segments: list[Segment] = []
    fatigue: Fatigue | None = None  # null where nothing was corrected for it
    incidents: list[Incident]
    truth: Truth | None = None
    notes: list[str]
    timeline: list[TimelinePoint]

    @model_validator(mode="after")
    def _add_decisions(self) -> Self:
        """Compute the decisions of a new result, or of one that was stored without them."""
        compared_arms = {name for comparison in self.comparisons for name in (comparison.arm, comparison.against)}
        if missing := compared_arms - self.arms.keys():
            raise ValueError(f"`comparisons` refers to the arm {min(missing)!r}, which is not in `arms`")
        if self.decision is None and self.comparisons:
            self.decision, *self.other_decisions = decide_arms(self)
        return self
