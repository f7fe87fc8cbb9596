"""The page of a replay, a drill or a simulation."""

import shlex
from collections.abc import Iterator
from itertools import chain

from replay.output.descriptions import build_policy_terms, describe_log, iter_fatigue_charts
from replay.output.page import Page, PageNote, Section
from replay.output.run import charts, tables
from replay.output.run.answer import MAIN_MODEL_METRICS, build_answer
from replay.output.run.arms import describe_arm
from replay.output.run.drill import build_drill_answer, iter_fault_sections
from replay.output.run.notes import build_impact_notes, build_run_notes
from replay.output.run.segments import iter_segment_sections
from replay.output.run.simulation import build_simulation_answer, build_truth_table
from replay.results import arms
from replay.results.run import RunResult
from replay.scenario import format_flag
from simulator.users.world import World

_ABLATION_LEAD = "Each arm adds one thing to the one before it, so that a change can be traced to its cause."
_ARMS_LEAD = "CTR, clicks and revenue are as counted, over the ads shown. The other figures include withheld ads."
_JOINER_LEAD = (
    "A click that misses the window is late, and one that a fault took never arrived. Label age runs from an "
    "impression until serving has learned from it. Peak size is the most impressions waiting at once. At a trip, the "
    "guard stops training and discards labels."
)
_LIMITATIONS = (
    "A log cannot show effects that take weeks, such as users who come back more often, nor what else would fill a "
    "withheld slot. Only a live test can."
)


def build_run_page(result: RunResult) -> Page:
    if result.incidents:
        answer = build_drill_answer(result)
    else:
        answer = build_simulation_answer(result) if result.truth else build_answer(result)
    subcommand = "simulate" if result.truth else "replay"
    command = shlex.join(["adreplay", subcommand, *_iter_source_flags(result), *result.scenario.flags()])
    policies = [result.scenario.of(arm).policy_spec for arm in result.arms if arms.get_withheld_share(result, arm)]
    sections = list(_iter_sections(result))
    return Page(subcommand, describe_log(result.log), answer, sections, command, build_policy_terms(policies))


def _iter_sections(result: RunResult) -> Iterator[Section]:
    is_drill, metrics = bool(result.incidents), tables.select_metrics(result)
    yield from iter_fault_sections(result)
    yield Section("Replay against the truth", tables=[build_truth_table(result)], in_terminal=not is_drill)
    notes = [PageNote(arm, describe_arm(result, arm)) for arm in result.arms]
    yield Section("The arms", notes=notes, in_terminal=False)
    title, lead = ("Step by step", _ABLATION_LEAD) if arms.is_ablation(result) else ("Arm against arm", "")
    table, notes = tables.build_changes_table(result, metrics), [] if is_drill else build_impact_notes(result)
    yield Section(title, lead, charts.iter_change_charts(result), [table], notes, in_terminal=not is_drill)
    table = tables.build_changes_table(result, [metric for metric in MAIN_MODEL_METRICS if metric not in metrics])
    yield Section("More changes", tables=[tables.build_uncorrected_table(result), table], in_terminal=False)
    yield from iter_segment_sections(result)
    lead = "" if arms.has_too_few_clicks(result) else _ARMS_LEAD
    yield Section("Each arm's figures", lead, tables=[tables.build_arms_table(result)])
    yield Section("Over time", charts=charts.iter_timeline_charts(result))
    table = tables.build_joiner_table(result)
    has_events = is_drill or any(arm.guard and arm.guard.trips for arm in result.arms.values())
    yield Section("The joiner", _JOINER_LEAD, charts.iter_delay_charts(result), [table], in_terminal=has_events)
    user_charts = chain(iter_fatigue_charts(result.fatigue), charts.iter_ignored_charts(result))
    yield Section("Who sees the ads", charts=user_charts)
    yield Section("The models", charts=charts.iter_model_charts(result))
    yield Section("What this rests on", notes=build_run_notes(result))
    if result.truth is None:
        yield Section("Limits", notes=[PageNote("Blind spots", _LIMITATIONS)], in_terminal=False)


def _iter_source_flags(result: RunResult) -> Iterator[str]:
    if result.truth is None:
        yield from ("--log", "YOUR_LOG")
        return
    yield from ("--rows", str(result.log.impressions))
    for name, default in World().model_dump().items():
        if (value := result.truth.world.get(name, default)) != default:
            yield from (format_flag(name), str(value))
