"""The result of a sweep, as it is stored and printed. Every change is relative: 0.05 is +5%."""

import math
from enum import StrEnum, auto
from typing import Any, Literal, get_args

from pydantic import BaseModel
lazy import pandas as pd

from replay.metrics.registry import METRICS
from replay.metrics.schema import Comparison, Estimate
from replay.results.decision import Decision, Status
from replay.results.run import RunResult
lazy from replay.experiments.sweep.decisions import add_decisions

SettingValues = dict[str, str]  # varied settings, named and valued as the user wrote them
Objective = Literal["ne", "revenue", "clicks", "ctr"]
OBJECTIVES = get_args(Objective)
# Why a comparison group has no ranking, or no setting to recommend.
UnrankedReason = Literal["few clicks", "unscored", "other rows", "alone", "seeds", "all shown"]
# Which rules decide: those of one comparison group, or `consistency` across groups.
DecisionType = Literal["cheapest", "delivery", "max_loss", "sensitivity", "unranked", "consistency"]
COST_TIE_RATIO = 1.05  # costs within this ratio are a tie


def format_settings(values: SettingValues) -> str:
    """Return text such as `window=10m publish-every=1h`."""
    return " ".join(f"{name}={value}" for name, value in values.items())


class SweepReason(StrEnum):
    """The rule that determined the status of a sweep's decision. The limit is `--margin` or `--max-loss`."""

    WITHIN_LIMIT = auto()
    STRADDLES_LIMIT = auto()
    OVER_LIMIT = auto()
    BEST_IS_CHEAPEST = auto()
    CHEAPER_OVER_LIMIT = auto()
    CHEAPER_STRADDLES_LIMIT = auto()
    SIGNIFICANT_LEAD = auto()
    LEAD_NOT_SIGNIFICANT = auto()
    SIGNIFICANT_GAIN = auto()
    UNEQUAL_VOLUME = auto()
    NOTHING_WITHHELD = auto()
    NO_DIFFERENCE = auto()
    SIGNIFICANT_LOSS = auto()
    NOT_SIGNIFICANT = auto()
    TOO_FEW_CLICKS = auto()
    NOT_RANKED = auto()
    SAME_IN_ALL_CONDITIONS = auto()
    DEPENDS_ON_CONDITIONS = auto()


class SweepDecision(Decision):
    """A decision on a setting. `arm` is the evaluated arm of its run, and `against` is that run's first arm.

    `trades_revenue` ignores the volumes, and is set only for a significant lead and for the choice of `--max-loss`.
    """

    reason: SweepReason  # type: ignore[assignment]
    question: DecisionType
    contests: list[int]  # indices in `SweepResult.contests`; the next three index the first group's `standings`
    selected: int | None
    alternative: int | None  # the setting that `selected` is contrasted with, or the nearest miss if there is none
    undecided: list[int]  # the settings that the intervals do not rule out
    side_effect: Objective | None  # a metric other than the objective in which `selected` loses significantly


class SweepRun(BaseModel):
    vary: SettingValues
    result: RunResult  # exactly what a single replay gives


class FailedRun(BaseModel):
    vary: SettingValues
    error: str


class Cost(BaseModel):
    """The first four are 0 for an arm that does not learn."""

    publishes: int
    retrains: int
    rows_trained: int
    joiner_size: int  # the peak number of buffered impressions
    work_per_row: float | None = None  # to score one impression; null for an opaque model, such as a plug-in

    def compute_ratio(self, other: Cost) -> float:
        """Return the product of the ratios to `other`. The units differ, so halving any one cost counts equally."""
        return math.prod((1 + cost) / (1 + other_cost) for _, cost, other_cost in self._pair_costs(other))

    def list_differences(self, reference: Cost) -> list[tuple[str, float, float]]:
        """Return the name and both values of each cost that differs by more than a tie, the greatest saving first."""
        differences = []
        for name, cost, reference_cost in self._pair_costs(reference):
            if max(cost, reference_cost) > min(cost, reference_cost) * COST_TIE_RATIO:
                differences.append((name, cost, reference_cost))
        return sorted(differences, key=lambda difference: (1 + difference[1]) / (1 + difference[2]))

    def _pair_costs(self, other: Cost) -> list[tuple[str, float, float]]:
        return [(name, cost, getattr(other, name)) for name, cost in self if None not in (cost, getattr(other, name))]


class CandidateResult(BaseModel):
    """The metrics of the evaluated arm under one setting. Runs that differ only in seed are pooled."""

    vary: SettingValues  # the settings that its group compares
    runs: list[int]  # indices in `SweepResult.runs`
    arm: str
    ne: float | None
    calibration: float | None
    coverage: float | None  # the share of clicks that joined, which explains calibration
    ctr: float | None
    show_rate: float | None
    clicks: int | None = None
    revenue_per_day: float | None = None
    cost: Cost
    against_baseline: Comparison | None = None  # its run's first arm; null unless the sweep varies delivery
    against_best: Comparison | None  # null for the best itself, and where there is no best
    within_margin: bool | None  # null if the group has no `cheapest`
    margin_status: Status | None = None  # the same test for the whole interval; also null for the best


class ComparisonGroup(BaseModel):
    """Settings that are alternatives to each other. Most sweeps have one group.

    A fault or a show rate is a condition, not a choice. A sweep that varies both has one group for each condition.
    """

    given: SettingValues  # the conditions; empty if the sweep has only one group
    by: Objective  # the metric that selects `best`
    delivery: bool = False  # whether it compares delivery settings, and not models or their training
    obstacle: UnrankedReason | None = None
    standings: list[CandidateResult]  # in the order that values were given
    best: int | None  # indices in `standings`
    cheapest: int | None  # of those within the margin; null where the log or the question allows no such choice
    seeds: int
    seeds_agreeing: int | None  # the seeds in which the cheapest is within the margin of that seed's best
    decision: SweepDecision | None = None
    answer: str = ""

    @property
    def has_equal_volume(self) -> bool:
        return all(
            candidate.against_best.volume != "different" for candidate in self.standings if candidate.against_best
        )


class TradeoffPoint(BaseModel):
    run: int  # an index in `SweepResult.runs`
    show_rate: float
    ctr: float | None
    clicks_kept: float | None  # a share of the clicks that showing every ad brings
    ctr_lift: Estimate | None  # against the run's first arm, so null if it has only one
    clicks_change: Estimate | None
    revenue_change: Estimate | None = None


class TradeoffCurve(BaseModel):
    """The metrics of one policy at several show rates."""

    name: str  # the policy, and any other settings that distinguish curves
    policy: str
    arm: str
    points: list[TradeoffPoint]  # by ascending show rate


class MaxLossChoice(BaseModel):
    """The candidate that `--max-loss` chose on one half of the users, and its result on the other half."""

    max_loss: float
    trials: list[Comparison]  # each candidate against its baseline, on the selection half
    within_limit: list[bool] = []  # for each trial, whether its estimated loss is at most `max_loss`
    chosen: int | None  # an index in `trials` and in the group's `standings`; null if none is within `max_loss`
    held_out: Comparison | None  # the chosen one against its baseline, on the other half
    flags: str = ""  # the chosen settings, as typed on the command line
    handover: str = ""  # the same, as a description for a serving engineer


class SweepResult(BaseModel):
    """Its sentences are empty until `replay.output.sweep.answer.add_sentences` returns a copy with them."""

    format: Literal[1] = 1
    version: str
    answer: str = ""  # a summary in a few sentences
    conclusion: str = ""
    decision: SweepDecision | None = None  # null if every run failed, and in a result from 0.1.0
    varied: list[str]
    margin: float  # the acceptable loss relative to the best
    objective: Objective | None = None  # as requested; each group's `by` is the one that it used
    choice: MaxLossChoice | None = None
    contests: list[ComparisonGroup]
    tradeoff: list[TradeoffCurve]  # empty unless keep, min-score or policy varies
    notes: list[str]
    failures: list[FailedRun]
    runs: list[SweepRun]  # the completed runs, in the order of the values; the last setting varies fastest

    def model_post_init(self, _context: Any, /) -> None:
        """Compute the decisions of a new result, or of one that was stored without them."""
        if self.decision is None:
            add_decisions(self)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each setting, with its changes against the best. A failed run has only an `error`."""
        rows, chosen = [], self.choice.chosen if self.choice else None
        for group in self.contests:
            for index, candidate in enumerate(group.standings):
                row = group.given | candidate.vary | {"best": index == group.best}
                row |= {"cheapest": index == group.cheapest, "chosen": index == chosen, **dict(candidate.cost)}
                row |= candidate.model_dump(exclude={"vary", "runs", "cost", "against_best", "against_baseline"})
                for prefix, comparison in (("", candidate.against_best), ("baseline.", candidate.against_baseline)):
                    for name in (METRICS[metric].change_key for metric in (*OBJECTIVES, "calibration")):
                        row |= {f"{prefix}{name}.{key}": value for key, value in getattr(comparison, name, None) or ()}
                rows.append(row)
        unranked = dict.fromkeys(("best", "cheapest", "chosen"), False)
        return pd.DataFrame(rows + [failure.vary | unranked | {"error": failure.error} for failure in self.failures])
