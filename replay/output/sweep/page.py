"""The page of a sweep. A large sweep is truncated, with a note."""

import shlex
from collections.abc import Iterator

from policies.rules import RuleSpec
from replay.experiments.sweep.combinations import SettingPath
from replay.experiments.sweep.schema import ComparisonGroup, MaxLossChoice, SweepResult, format_settings
from replay.formats import escape_controls, format_plural, format_share, join_names
from replay.output.descriptions import build_log_notes, build_policy_terms, describe_log, describe_policy
from replay.output.page import Page, PageNote, Section
from replay.output.run.notes import list_used_features
from replay.output.sweep.answer import build_sweep_answer
from replay.output.sweep.charts import iter_frontier_charts, iter_group_charts, iter_tradeoff_charts
from replay.output.sweep.phrases import describe_tradeoff, format_percent
from replay.output.sweep.tables import iter_choice_tables, iter_group_tables
from replay.scenario import Scenario
from simulator.policy_specs import PolicySpec

_MAX_GROUPS = 6
_MAX_ROWS = 200  # in the charts, or in the tables, of all groups together
_MAX_NOTES = 40
_NEXT_STEP = (
    "This is the best of the settings that were tried. To see whether a model's scores would pick better ads to "
    "withhold, run replay with this flag and the default arms."
)


def build_sweep_page(result: SweepResult) -> Page:
    groups, subject = result.contests[:_MAX_GROUPS], format_plural(len(result.runs), "run")
    failures = [PageNote("Failed", f"{format_settings(run.vary)}: {run.error}") for run in result.failures]
    sections = [Section("Runs that failed", notes=_truncate_notes(failures), in_terminal=False)]
    if result.choice and groups[0].obstacle != "few clicks":
        sections += _iter_choice_sections(result.choice, groups[0])
    elif result.runs:
        sections.append(Section("The trade-off", charts=iter_tradeoff_charts(result, _MAX_ROWS)))
        sections += (_build_group_section(group, result.margin, _MAX_ROWS // len(groups)) for group in groups)
    if result.runs:
        subject += f" on {describe_log(result.runs[0].result.log)}"
        sections.append(Section("Assumptions", notes=_truncate_notes(list(_iter_assumptions(result)))))
    command = shlex.join(["adreplay", "sweep", "--log", "YOUR_LOG", *_iter_flags(result)])
    return Page("sweep", subject, build_sweep_answer(result), sections, command, _build_terms(result))


def describe_failures(result: SweepResult) -> str:
    """List each distinct error once, after the settings that raised it."""
    settings_by_error: dict[str, list[str]] = {}
    for failure in result.failures:
        settings_by_error.setdefault(failure.error, []).append(format_settings(failure.vary))
    lines = [escape_controls(f"  {join_names(settings)}: {error}") for error, settings in settings_by_error.items()]
    return "\n".join([f"{len(result.failures)} of {len(result.failures) + len(result.runs)} runs failed.", *lines])


def _build_group_section(group: ComparisonGroup, margin: float, max_rows: int) -> Section:
    title = f"With {format_settings(group.given)}" if group.given else "Each setting"
    lead, notes = "", []
    if group.given and group.answer and not group.obstacle:
        # The terminal prints notes but no lead. For a delivery group, its tables are enough.
        if group.delivery:
            lead = group.answer
        else:
            notes = [PageNote("Answer", f"{title}: {group.answer}")]
    tables = [table.truncate(max_rows) for table in iter_group_tables(group, margin)]
    return Section(title, lead, iter_group_charts(group, margin, max_rows), tables, notes)


def _iter_choice_sections(choice: MaxLossChoice, group: ComparisonGroup) -> Iterator[Section]:
    if choice.held_out and not choice.held_out.too_few_clicks:
        notes = [PageNote("Flag", choice.flags), PageNote("In words", choice.handover), PageNote("Next", _NEXT_STEP)]
        yield Section("For the serving engineer", notes=notes)
    tables = [table.truncate(_MAX_ROWS) for table in iter_choice_tables(choice, group)]
    yield Section("The frontier", charts=iter_frontier_charts(choice, group, _MAX_ROWS), tables=tables)


def _iter_assumptions(result: SweepResult) -> Iterator[PageNote]:
    if len(result.contests) > _MAX_GROUPS:
        text = f"This shows {_MAX_GROUPS} of {len(result.contests):,} comparisons; result.json holds them all."
        yield PageNote("Shortened", text)
    yield from (PageNote("Note", note) for note in result.notes)
    candidates = [candidate for group in result.contests for candidate in group.standings]
    comparisons = [row for candidate in candidates for row in (candidate.against_best, candidate.against_baseline)]
    if any(comparison and comparison.fatigue_corrected for comparison in comparisons):
        text = "Changes in CTR, clicks and revenue are corrected for the fatigue measured in the log."
        yield PageNote("Fatigue", text if result.choice else text + _describe_uncorrected(result.contests[0]))
    seed_count = max(group.seeds for group in result.contests)
    scope = f"include the noise between {seed_count} seeds" if seed_count > 1 else "describe the models as trained"
    arms = join_names(dict.fromkeys(candidate.arm for candidate in candidates))
    if rule_names := sorted({policy.name for policy in _list_policies(result) if isinstance(policy, RuleSpec)}):
        arms += f", under {join_names(rule_names)}"
    yield PageNote("Arm", f"Figures are those of the arm {arms}. Brackets hold 95% intervals, which {scope}.")
    features = list_used_features(run.result for run in result.runs)
    yield from dict.fromkeys(note for run in result.runs for note in build_log_notes(run.result.log, features))


def _describe_uncorrected(group: ComparisonGroup) -> str:
    best = group.standings[group.best or 0]
    comparison = best.against_baseline
    if group.obstacle or not comparison or not comparison.uncorrected:
        return ""
    tradeoff = describe_tradeoff(comparison.model_copy(update=dict(comparison.uncorrected)), group.by)
    return f" In a plain replay, {format_settings(group.given | best.vary)} {tradeoff}."


def _list_policies(result: SweepResult) -> list[PolicySpec]:
    candidates = (candidate for group in result.contests[:_MAX_GROUPS] for candidate in group.standings)
    arms = (result.runs[candidate.runs[0]].result.scenario.of(candidate.arm) for candidate in candidates)
    return list(dict.fromkeys(arm.policy_spec for arm in arms))


def _build_terms(result: SweepResult) -> dict[str, str]:
    """Define the baseline and each policy. Of the rules with the same name, only the first is described."""
    policies = [] if result.choice and result.choice.flags else _list_policies(result)
    terms = build_policy_terms(policy for policy in policies if not isinstance(policy, RuleSpec))
    for name, rule in {rule.name: rule for rule in reversed(policies) if isinstance(rule, RuleSpec)}.items():
        terms[name] = f"{terms.get(name, '')} With {rule.format_parameters()}: {describe_policy(rule)}".lstrip()
    if result.runs and any(candidate.against_baseline for candidate in result.contests[0].standings):
        name, arm = next(iter(result.runs[0].result.arms.items()))
        volume = "every ad" if arm.show_rate == 1 else f"{format_share(arm.show_rate)} of ads"
        terms[name] = f"The baseline, which shows {volume}."
    return terms


def _truncate_notes(notes: list[PageNote]) -> list[PageNote]:
    if len(notes) <= _MAX_NOTES:
        return notes
    return [*notes[:_MAX_NOTES], PageNote("More", f"{len(notes) - _MAX_NOTES:,} more are in result.json.")]


def _iter_flags(result: SweepResult) -> Iterator[str]:
    combinations = [*(run.vary for run in result.runs), *(failure.vary for failure in result.failures)]
    for name in result.varied:
        yield from ("--vary", f"{name}={','.join(dict.fromkeys(values[name] for values in combinations))}")
    if result.runs:
        varied = {path.setting for path in map(SettingPath.parse, result.varied) if not (path.arm or path.parameter)}
        yield from Scenario(**result.runs[0].result.scenario.model_dump(exclude=varied, exclude_defaults=True)).flags()
    yield from ("--margin", str(result.margin))
    if result.objective:
        yield from ("--objective", result.objective)
    if result.choice:
        yield from ("--max-loss", format_percent(result.choice.max_loss))
