"""The settings of a synthetic world. The flags of `generate` and `simulate` are generated from them."""

from functools import partial
from typing import Annotated, Literal

from pydantic import BeforeValidator

from simulator.delays import DEFAULT_CLICK_DELAY, ClickDelay
from simulator.settings import DurationText, PositiveDurationText, SettingsModel, define_setting

_field = partial(define_setting, "World")


class World(SettingsModel):
    """A spread is a standard deviation of the log odds of a click, unless it says otherwise."""

    days: float = _field(7.0, "About how many days the log spans.", ge=0.001, le=3650)
    users: int | None = _field(None, "How many users there are; by default one for 25 rows.", ge=1, le=50_000_000)
    ads_per_session: float = _field(6.0, "The mean length of a session, which has a long tail.", ge=1, le=10_000)
    ctr: float = _field(0.02, "The CTR, roughly, when every ad is shown.", ge=1e-6, le=0.9)
    features: int = _field(8, "Category columns besides the user id and the ad type.", ge=0, le=1000)
    quantities: int = _field(0, "Further feature columns that hold fractions.", ge=0, le=1000)

    daily_rhythm: float = _field(0.6, "How far traffic, and less so CTR, swings within a day.", ge=0, le=1)
    drift: float = _field(0.3, "The spread of the drift, over days, of each ad's and site's odds.", ge=0, le=3)
    ad_lifetime: PositiveDurationText = _field("4d", "How long a typical ad runs before a new one replaces it.")
    ctr_change: float = _field(1.0, "A lasting factor on every click's probability, from --ctr-change-at.", ge=0)
    ctr_change_at: DurationText = _field("3d", "When --ctr-change begins, counted from the start.")

    user_spread: float = _field(0.8, "The spread between users that no logged trait explains.", ge=0, le=3)
    session_spread: float = _field(0.5, "The spread between one user's sessions.", ge=0, le=3)
    fatigue: float = _field(0.5, "The share of the odds of a click that a fully fatigued user loses.", ge=0, le=1)
    fatigue_form: Literal["gradual", "sudden", "campaign"] = _field(
        "gradual",
        "gradual: half of the loss after --patience ignored ads. sudden: none before, then all of it. "
        "campaign: gradual, but with separate fatigue for each advertiser.",
    )
    patience: float = _field(4.0, "The ignored-ad count that sets the scale of fatigue; see --fatigue-form.", gt=0)
    recovery: PositiveDurationText = _field("1h", "The half-life of fatigue.")
    bursts: float = _field(3.0, "Added odds, as a multiple, just after a click with a short dwell.", ge=0, le=1000)
    type_fatigue: float = _field(0.4, "The share of its odds that an ad type loses once it is clicked.", ge=0, le=1)

    # Confounders: each can mimic or mask fatigue in a log.
    keen_stay: float = _field(0.0, "The correlation of a session's length with its click odds.", ge=0, le=1)
    click_ends_session: float = _field(0.0, "The probability that a click ends the session.", ge=0, le=1)
    click_pause: DurationText = _field("0", "The mean time by which a click delays the next ad.")
    attention_fade: float = _field(
        0.0, "The share of the odds lost over a session, with or without ads; half of it in 3 minutes.", ge=0, le=1
    )
    pace_spread: float = _field(0.0, "The spread of the log time between ads, from session to session.", ge=0, le=2)

    click_delay: Annotated[str, BeforeValidator(lambda value: str(ClickDelay.parse(str(value))))] = _field(
        DEFAULT_CLICK_DELAY, "From impression to click: a duration, or lognormal:median=...,sigma=..."
    )
    delay_spread: float = _field(0.0, "The spread of the log delay between devices and placements.", ge=0, le=5)
