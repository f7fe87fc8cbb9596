"""Describes a run's inputs for any page: the log, its measured fatigue, and the policies."""

from collections.abc import Iterable, Iterator

from policies.rules import Backoff, FrequencyCap, MinGap
from replay.formats import (
    format_change,
    format_estimate,
    format_interval,
    format_plural,
    format_seconds,
    format_share,
    format_timestamp,
    join_names,
)
from replay.logs.summary import LogSummary
from replay.metrics.schema import MIN_CLICKS, Fatigue, FatigueLimitation, FatiguePoint
from replay.output.page import BLUE, GREY, Axis, Chart, Mark, PageNote, Point
from simulator.plugins import PluginSpec
from simulator.policy_specs import PolicySpec, PrioritySpec

_MAX_EXCLUSION_REASONS = 5
_ANOMALY_NOUNS = {
    "duplicate_impressions": "duplicate impression",
    "repeat_clicks": "repeat click",
    "orphan_clicks": "orphan click",
    "early_clicks": "early click",
}


def describe_log(log: LogSummary) -> str:
    span = f"{format_timestamp(log.start)} to {format_timestamp(log.end)}"
    caveat = ", with assumed click delays" if log.click_times == "assumed" else ""
    return f"{format_plural(log.impressions, 'impression')}, {span}{caveat}"


def build_log_notes(log: LogSummary, features: list[str] | None = None) -> list[PageNote]:
    """`features` are those that the models used. The default is all features of `log`."""
    counts = {"impression": log.impressions, "click": log.clicks, "user": log.users}
    notes = [PageNote("Log", f"{join_names(format_plural(count, noun) for noun, count in counts.items())}.")]
    anomalies = [format_plural(count, noun) for field, noun in _ANOMALY_NOUNS.items() if (count := getattr(log, field))]
    if anomalies:
        notes.append(PageNote("Quirks", f"{join_names(anomalies)}."))
    if log.click_times == "assumed":
        notes.append(PageNote("Delays", f"Delays are assumed, not measured: {log.click_delay}."))
    if feature_names := join_names(log.features if features is None else features):
        notes.append(PageNote("Features", f"{feature_names}. Each must be known before the ad is shown."))
    elif not log.features:
        notes.append(PageNote("Features", "None."))
    if excluded := list(log.left_out):
        sentences = [f"{name}: {log.left_out[name]}." for name in excluded[:_MAX_EXCLUSION_REASONS]]
        if len(excluded) > _MAX_EXCLUSION_REASONS:
            sentences.append(f"Also {join_names(excluded[_MAX_EXCLUSION_REASONS:])}.")
        sentences.append("--features keeps a column that is known before the ad is shown.")
        notes.append(PageNote("Left out", " ".join(sentences)))
    return [*notes, *(PageNote("Note", note) for note in log.notes)]


def explain_few_clicks(log: LogSummary) -> str:
    """Return the likely cause of too few clicks, and how to fix it."""
    if log.orphan_clicks > log.clicks:
        return (
            f"{format_plural(log.orphan_clicks, 'click')} matched no impression. "
            "Check that the clicks and the impressions have the same ids and cover the same time."
        )
    if not log.clicks:
        return "The log has no clicks at all. Check that they were exported, and name their file with --clicks."
    if log.clicks >= 2 * MIN_CLICKS:
        return (
            f"The log has {format_plural(log.clicks, 'click')}, but most fall in the warm-up or on withheld ads. "
            "Shorten --warmup, show more ads, or use a longer log."
        )
    required_count = float(f"{20 * MIN_CLICKS * log.impressions / log.clicks:.2g}")
    return (
        f"The log is too short for its CTR of {format_share(log.clicks / log.impressions)}. "
        f"About {required_count:,.0f} impressions would hold {20 * MIN_CLICKS:,} clicks, enough to see a large change."
    )


_WITHHELD_ADS = {
    "threshold": "the ads least likely to be clicked",
    "revenue": "the ads expected to earn the least, by score times value",
    "backoff": "ads from the users who have ignored the most ads in a row",
    "frequency-cap": "ads from the users who have seen the most ads in the session",
    "random": "ads at random",
}


def describe_policy(policy: PolicySpec) -> str:
    """The description of a rule is complete enough for a serving engineer to implement it."""
    match policy:
        case PrioritySpec(name):
            return f"Withhold {_WITHHELD_ADS[name]}."
        case PluginSpec():
            return "A policy of your own."
        case Backoff(after, rest):
            return (
                f"Once a user has ignored {format_plural(after, 'ad')} in a row, show them none until {rest} after "
                "their last ad. A click, or that long without an ad, resets the count."
            )
        case FrequencyCap(ads, per, by):
            span = "in a session" if per == "session" else f"in any {per}"
            scope = f" with the same {by}" if by else ""
            return f"Show a user at most {format_plural(ads, 'ad')}{scope} {span}."
        case MinGap(gap):
            return f"Show a user no ad until {gap} after their last one."
    raise NotImplementedError(f"describe_policy has no case for the rule {policy}.")


def build_policy_terms(policies: Iterable[PolicySpec]) -> dict[str, str]:
    """Return a definition of each policy, for `Page.terms`."""
    terms = {}
    for policy in policies:
        if isinstance(policy, PrioritySpec):
            terms[str(policy)] = f"As a policy: withhold {_WITHHELD_ADS[policy.name]}."
        else:
            terms[str(policy)] = describe_policy(policy)
    return terms


_ORDINALS = ("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_CARDINALS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_LIMITATIONS: dict[FatigueLimitation, str] = {
    "coarse_times": "its times are too coarse to put a session's ads in order",
    "short_sessions": "few of its sessions are long",
    "few_clicks": "it has few clicks",
    "even_pace": "its ads come at so even a pace that tiring of ads looks much like attention fading with time",
}
_RAW_SERIES, _MEASURED_SERIES = "as counted", "caused by the earlier ads"


def describe_fatigue(fatigue: Fatigue) -> Iterator[str]:
    if fatigue.limit == "no_users":
        yield "The log has no user ids, so fatigue cannot be measured."
        return
    if fatigue.reference_point and (fatigue.reference_point.measured.sign or not fatigue.limit):
        yield _describe_fatigue_point(fatigue.reference_point)
    if half_life := fatigue.half_life_seconds:
        value, low, high = (_format_half_life(bound or 0) for bound in (half_life.value, half_life.low, half_life.high))
        yield f"Users recover with a half-life of about {value} (95% interval {low} to {high})."
    if fatigue.limit:
        cause, clicks = _LIMITATIONS[fatigue.limit], format_plural(fatigue.clicks_compared, "click")
        if fatigue.limit != "even_pace":
            cause += f": only {clicks} could be compared with other ads of the same session"
        yield f"This log says little about fatigue, because {cause}."
        yield "The intervals of corrected changes are widened to allow for that."


def _describe_fatigue_point(point: FatiguePoint) -> str:
    ordinal, earlier_count, effect = _ORDINALS[point.ad - 2], _CARDINALS[point.ad - 2], point.measured
    raw_change = f"{abs(point.raw):.0%} {'lower' if point.raw < 0 else 'higher'}"
    raw = f"As counted, the {ordinal} ad's CTR is {raw_change} than the first's"
    if not effect.sign:
        noun = "ads" if point.ad > 2 else "ad"
        return (
            f"The log shows no significant fatigue. The effect of {earlier_count} earlier {noun} on the clicks of a "
            f"session's {ordinal} is {format_change(effect.value)} ({format_interval(effect)}). {raw}."
        )
    if point.raw < effect.value < 0:
        raw += "; the rest comes from which users stay, and for how long"
    return (
        f"A session's {ordinal} ad gets {abs(effect.value):.0%} {'fewer' if effect.value < 0 else 'more'} clicks "
        f"because of the {earlier_count} before it ({format_interval(effect)}). {raw}."
    )


def _format_half_life(seconds: float) -> str:
    """A half-life is known to a factor of two at best, so one significant digit is enough."""
    unit = next((unit for unit in (86_400, 3600, 600, 60) if seconds >= unit), 1)
    return format_seconds(round(seconds / unit) * unit)


def iter_fatigue_charts(fatigue: Fatigue | None) -> Iterator[Chart]:
    if not (fatigue and fatigue.reference_point):
        return
    points = []
    for point in fatigue.curve:
        effect, label = point.measured, f"ad {point.ad} against the first"
        points.append(Point(point.ad, point.raw, series=_RAW_SERIES, tooltip={label: format_change(point.raw)}))
        tooltip = {label: format_estimate(effect)}
        points.append(Point(point.ad, effect.value, effect.low, effect.high, _MEASURED_SERIES, tooltip))
    caption = (
        "CTR changes through a session partly because users tire, and partly because those who stay differ from those "
        "who leave. The blue curve, with its 95% interval, is the first part alone: it compares ads within a session."
    )
    x, y = Axis("the ad's place in its session"), Axis("CTR against the first ad's", "change")
    colours = {_RAW_SERIES: GREY, _MEASURED_SERIES: BLUE}
    yield Chart("Fatigue", caption, x, y, points, marks=[Mark("y", 0)], colours=colours)
