"""Counts per user or, with `by`, per user and value of a column, such as the campaign.

`per` and `rest` are a duration, such as "1d", or "session". Ads with a missing value in `by` share one count.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shown:
    """Ads shown to the user less than `per` ago."""

    per: str
    by: str | None = None


@dataclass(frozen=True)
class Clicked:
    """Ads shown to the user less than `per` ago, whose click has arrived."""

    per: str
    by: str | None = None


@dataclass(frozen=True)
class Ignored:
    """Ads shown since the last one whose click has arrived. It resets to 0 once `rest` has passed with none shown."""

    rest: str
    by: str | None = None


Count = Shown | Clicked | Ignored
