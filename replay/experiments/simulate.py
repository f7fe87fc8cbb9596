"""Runs the arms against reactive users, to measure the bias of a replay of their log."""

from copy import replace
from functools import partial

import pyarrow as pa

from replay.experiments.generate import create_market, iter_log_tables
from replay.logs import read_log
from replay.metrics.schema import Comparison, NullReason, TrueComparison, Truth
from replay.metrics.truth import ExpectedSums, compute_true_changes
from replay.results.run import RunResult
from replay.runner.assembly import assemble_result
from replay.runner.execution import Progress, run_plan
from replay.runner.plan import Plan, build_plan
from replay.runner.source import ReplaySource
from replay.scenario import Scenario
from simulator.errors import InputError
from simulator.events import Batch, ServingResult
from simulator.specs import ArmSpec
from simulator.users.reactions import ClickModel, Offers, ReactiveUsers
from simulator.users.world import World

MAX_CELLS = 200_000_000  # rows times columns of the world's log, which is held in memory
_FIXED_COLUMN_COUNT = 12


def simulate_world(
    rows: int, scenario: Scenario | None = None, world: World | None = None, progress: Progress | None = None
) -> RunResult:
    """Measure the arms on reactive users. The result's `truth` has the true lifts and a replay's estimates of them.

    Its `fatigue` is that replay's estimate. The scenario's seed generates the world, which all repeats share.
    """
    scenario, world = scenario or Scenario(), world or World()
    max_rows = MAX_CELLS // (_FIXED_COLUMN_COUNT + world.features + world.quantities)
    if rows > max_rows:
        raise InputError(f"simulate holds its world in memory, so --rows can be at most {max_rows:,}, not {rows:,}.")
    simulation = WorldSimulation(rows, scenario.seed, world)

    def scale_progress(run_index: int) -> Progress | None:
        return (lambda completed, total: progress(run_index * total + completed, 2 * total)) if progress else None

    replayed, _ = simulation.run(scenario, reacting=False, progress=scale_progress(0))
    live, true_changes = simulation.run(scenario, reacting=True, progress=scale_progress(1))
    true_comparisons = [
        TrueComparison(arm=estimate.arm, against=estimate.against, **changes, replayed=estimate)
        for estimate, changes in zip(replayed.comparisons, true_changes, strict=True)
    ]
    truth = Truth(world=world.model_dump(), comparisons=true_comparisons)
    reason = {"fatigue": NullReason.USERS_REACTED}
    comparisons = [
        comparison.model_copy(update={"fatigue": None, "why_null": comparison.why_null | reason})
        for comparison in live.comparisons
    ]
    return live.model_copy(update={"comparisons": comparisons, "truth": truth, "fatigue": replayed.fatigue})


class WorldSimulation:
    """A world, and the log that it produces when every ad is shown. All runs in it get the same random draws."""

    def __init__(self, rows: int, seed: int, world: World) -> None:
        market = create_market(rows, seed, world)
        offer_chunks, tables = zip(*((chunk.offers, table) for chunk, table in iter_log_tables(market)), strict=True)
        self._world, self._user_count, self._offers = world, market.user_count, Offers.concat(list(offer_chunks))
        self.log = read_log(pa.concat_tables(tables))

    def run(
        self, scenario: Scenario, *, reacting: bool, progress: Progress | None = None
    ) -> tuple[RunResult, list[dict[str, float | None]]]:
        """Return the result, and for each of its comparisons the true changes over the ads that were shown."""
        plan = build_plan(self.log, scenario)
        source, create_user_model = ReplaySource.from_log(plan.log, plan.specs), None
        if reacting:
            iter_logged_batches = source.batches
            source = replace(source, batches=lambda: map(self._add_latent_outcomes, iter_logged_batches()))
            create_user_model = partial(ReactiveUsers, self._world, self._user_count, self._offers)
        oracle = _Oracle(self._world, self._user_count, self._offers, plan)
        outcomes = run_plan(
            source, plan, create_user_model=create_user_model, callback=oracle.add_batch, progress=progress
        )
        result = assemble_result(plan.log.summary, plan, outcomes)
        return result, [oracle.compute_changes(comparison) for comparison in result.comparisons]

    def _add_latent_outcomes(self, batch: Batch) -> Batch:
        """A less fatigued user may click where the log has no click, so every row needs a delay and a dwell time."""
        return replace(batch, delay_us=self._offers.delay_us[batch.row], dwell_us=self._offers.dwell_us[batch.row])


class _Oracle:
    """Applies each arm's decisions to a separate click model, and sums the true click probabilities."""

    def __init__(self, world: World, user_count: int, offers: Offers, plan: Plan) -> None:
        self._offers, self._arms = offers, plan.arms
        warmup = offers[: int(offers.time_us.searchsorted(plan.warmup_end_us, "right"))]
        self._sums = {spec: ExpectedSums(spec.pricing) for specs in plan.arms.values() for spec in specs}
        self._click_models = {spec: ClickModel(world, user_count) for spec in self._sums}
        for click_model in self._click_models.values():
            click_model.simulate_all_shown(warmup)

    def add_batch(self, spec: ArmSpec, batch: Batch, served: ServingResult) -> None:
        if spec in self._sums:
            probability = self._click_models[spec].simulate_rows(self._offers, batch.row, served.shown)
            self._sums[spec].add_batch(served, probability, batch.value)

    def compute_changes(self, comparison: Comparison) -> dict[str, float | None]:
        treatment = [self._sums[spec] for spec in self._arms[comparison.arm]]
        baseline = [self._sums[spec] for spec in self._arms[comparison.against]]
        return compute_true_changes(treatment, baseline, comparison.volume)
