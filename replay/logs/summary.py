"""The description of a log that results contain. Field names are stored as JSON keys."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class DataQualityCounts(BaseModel):
    """The rows that the join dropped or corrected. Logged clicks = clicks + repeat clicks + orphan clicks."""

    model_config = ConfigDict(frozen=True)

    duplicate_impressions: int = 0
    repeat_clicks: int = 0
    orphan_clicks: int = 0
    early_clicks: int = 0


class UncoveredSpan(BaseModel):
    """A time span whose impressions are excluded because their clicks are missing."""

    start: str
    end: str
    reason: str  # "no clicks" or "cut at export"


class LogSummary(DataQualityCounts):
    """Describes the whole log after deduplication, independently of its file format."""

    impressions: int
    clicks: int
    users: int
    features: list[str]
    click_times: Literal["logged", "assumed"]
    quantities: list[str] = []  # the numeric features
    left_out: dict[str, str] = {}  # features that leak the label or are unique in each row, with the reason
    click_delay: str | None = None  # the delay distribution, if click times are assumed
    format: str = "native"
    start: str = ""
    end: str = ""
    anonymous: int = 0  # the number of impressions with no user
    no_user: list[str] = []  # the user ids that were treated as anonymous
    other_events: dict[str, int] = {}  # row counts of the events that are neither impressions nor clicks
    uncovered: list[UncoveredSpan] = []
    uncovered_impressions: int = 0
    notes: list[str] = []


class ColumnUsage(BaseModel):
    """How one input column was read."""

    name: str
    used_as: list[str]  # its roles, and "feature"; empty if it is unused
    read_as: str = ""
