"""Turns scores into decisions, by comparing a priority with a paced or fixed threshold, or by applying a rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from policies.contract import Wave
from policies.pacer import TIE_BITS, Pacer
from policies.priorities import PRIORITIES
from policies.rules import RuleSpec
from simulator.errors import InputError, suggest_choice
from simulator.events import Batch, BoolArray, FloatArray, IntArray, Schema, ServingResult
from simulator.faults.injection import FaultyStream
from simulator.models.contract import Values
from simulator.plugins import PluginSpec
from simulator.policy_specs import PolicySpec, PrioritySpec
from simulator.random import draw_uniform
from simulator.serving.counters import ADD, CLICK, LIMIT, READ, Counter
from simulator.serving.features import FEEDBACK_FEATURES, compute_initial_features
from simulator.serving.plugin_policy import PluginPolicy
from simulator.serving.waves import Waves
from simulator.specs import DeliverySpec

Arrays = dict[str, NDArray[Any]]


def is_rule(spec: PolicySpec) -> bool:
    """Whether the policy is applied exactly, without pacing. A plug-in is loaded to determine this."""
    return PluginPolicy(spec).is_rule if isinstance(spec, PluginSpec) else isinstance(spec, RuleSpec)


def get_policy_columns(policy: PolicySpec, get_available: Callable[[], Sequence[str]]) -> tuple[str, ...]:
    """Return the log columns that `policy` reads. `get_available` lists those known before an ad is shown."""
    match policy:
        case PrioritySpec():
            return ()
        case RuleSpec():
            columns, counts = [], [policy.get_limit()[0]]
        case PluginSpec():
            plugin = PluginPolicy(policy)
            columns, counts = list(plugin.columns), list(plugin.counts.values())
    if counts and "user_id" not in get_available():
        raise InputError(
            f"The policy {policy} counts each user's ads, but the log has no user id. "
            "Name the column with --column user_id=NAME"
        )
    columns += [count.by for count in counts if count.by is not None]
    for column in columns:
        if column.lower() not in get_available():
            raise InputError(
                f"The policy {policy} reads {column!r}, but the log has no such column that is known before the ad "
                f"is shown. {suggest_choice(column.lower(), get_available())}"
            )
    return tuple(dict.fromkeys(columns))


def create_delivery(spec: DeliverySpec, schema: Schema, session_gap_us: int, seed: int) -> Delivery:
    match spec.policy:
        case PrioritySpec(name):
            return PriorityPolicy(PRIORITIES[name](), schema, session_gap_us, spec, seed)
        case RuleSpec():
            count, limit = spec.policy.get_limit()
            return BuiltinRule({spec.policy.name: Counter(count, session_gap_us, limit)})
        case PluginSpec():
            plugin = PluginPolicy(spec.policy)
            if plugin.is_rule:
                return PluginRule(plugin, schema, session_gap_us)
            return PriorityPolicy(plugin, schema, session_gap_us, spec, seed)


class Delivery:
    """Writes `shown` for each batch. Pass it the warm-up with `load_batch` and `warm_up`, then call `start`.

    Each wave then goes to `decide_wave` and, once its clicks are known, to `commit_wave`. If clicks are fixed and
    `needs_waves` is false, `decide_rows` takes any range of rows instead.
    """

    reads_feedback = False
    can_speculate = False  # whether rows may be decided again with different features

    def __init__(self, counters: Mapping[str, Counter]) -> None:
        self._counters, self.waves = counters, Waves()

    def load_batch(self, batch: Batch, result: ServingResult, feedback: Values, stream: FaultyStream) -> None:
        self._batch, self._scores, self._shown = batch, result.score, result.shown
        arguments = batch, result.shown, result.clicked, stream
        self._counts = {name: counter.load_batch(*arguments) for name, counter in self._counters.items()}
        self.waves.load_batch(batch)

    def warm_up(self, recent_count: int) -> None:
        """Count the loaded batch, whose ads are all shown."""
        self._update_counters(np.arange(len(self._batch)), READ | ADD | CLICK)

    def start(self, scores: FloatArray) -> None:
        """Receive the `scores` of the last rows of the warm-up."""

    def find_period_end(self, start: int, end: int) -> int:
        """Return the row, at most `end`, before which `record_decisions` must next be called."""
        return end

    def needs_waves(self, scores_use_feedback: bool) -> bool:
        """Return whether a decision depends on the user's earlier ones in a way that `decide_rows` cannot handle."""
        raise NotImplementedError

    def decide_wave(self, wave: IntArray) -> None:
        raise NotImplementedError

    def commit_wave(self, wave: IntArray) -> None:
        self._update_counters(wave, CLICK)

    def decide_rows(self, rows: IntArray) -> None:
        self.decide_wave(rows)

    def record_decisions(self, start: int, stop: int) -> None:
        """Record that the rows from `start` to `stop` are decided."""

    def finish(self) -> float | None:
        return None

    def _update_counters(self, rows: IntArray, steps: int) -> None:
        for counter in self._counters.values():
            counter.process_rows(rows, steps)


class BuiltinRule(Delivery):
    """The counter's kernel applies the limit, so any number of rows is decided in one call."""

    def needs_waves(self, scores_use_feedback: bool) -> bool:
        return scores_use_feedback and self.waves.has_ties  # scores only order a user's ads at one timestamp

    def decide_wave(self, wave: IntArray) -> None:
        self._update_counters(self.waves.sort_ties(wave, self._scores), READ | LIMIT | ADD)

    def decide_rows(self, rows: IntArray) -> None:
        self._update_counters(self.waves.sort_ties(rows, self._scores), READ | LIMIT | ADD | CLICK)


class VectorizedPolicy(Delivery):
    """Calls a policy object with each wave."""

    def __init__(self, policy: Any, schema: Schema, session_gap_us: int) -> None:
        counts = getattr(policy, "counts", {})
        super().__init__({name: Counter(count, session_gap_us) for name, count in counts.items()})
        self._policy, self._has_value = policy, schema.has_value and schema.value_known_before
        self.reads_feedback = getattr(policy, "reads_feedback", True)

    def load_batch(self, batch: Batch, result: ServingResult, feedback: Values, stream: FaultyStream) -> None:
        super().load_batch(batch, result, feedback, stream)
        value = batch.value if self._has_value else np.broadcast_to(1.0, len(batch))
        self._attributes: Arrays = {"score": result.score, "value": value, "time_us": batch.time_us, **self._counts}
        if self.reads_feedback:
            self._attributes.update(zip(FEEDBACK_FEATURES, feedback.T[-len(FEEDBACK_FEATURES) :], strict=True))
        names = getattr(self._policy, "columns", ())
        self._columns: Arrays = {name: batch.get_column(name).to_numpy(zero_copy_only=False) for name in names}

    def needs_waves(self, scores_use_feedback: bool) -> bool:
        return scores_use_feedback or self.reads_feedback or bool(self._counters)

    def decide_wave(self, wave: IntArray) -> None:
        if not self._counters:
            self._shown[wave] = self._evaluate(wave)
            return
        for rows in self.waves.iter_subwaves(wave, self._scores):
            self._update_counters(rows, READ)
            self._shown[rows] = self._evaluate(rows)
            self._update_counters(rows, ADD)

    def _evaluate(self, rows: IntArray) -> BoolArray:
        raise NotImplementedError

    def _create_wave(self, rows: IntArray) -> Wave:
        return Wave(rows, self._read_attribute, self._read_column)

    def _read_attribute(self, name: str, rows: IntArray) -> NDArray[Any]:
        if name not in self._attributes:
            raise AttributeError(f"A wave has no {name}. {suggest_choice(name, self._attributes)}")
        values = self._attributes[name][rows]
        return values if values.itemsize == 8 else values.astype(np.float64)

    def _read_column(self, name: str, rows: IntArray) -> NDArray[Any]:
        if name not in self._columns:
            raise LookupError(f"To read wave[{name!r}], give the policy the attribute columns = [{name!r}].")
        return self._columns[name][rows]


class PluginRule(VectorizedPolicy):
    """An anonymous impression gets a new user's features, because NaN would fail a test like `session_shown < 5`."""

    def __init__(self, policy: Any, schema: Schema, session_gap_us: int) -> None:
        super().__init__(policy, schema, session_gap_us)
        self._initial_features = compute_initial_features()

    def _evaluate(self, rows: IntArray) -> BoolArray:
        return self._policy.show(self._create_wave(rows))

    def _read_attribute(self, name: str, rows: IntArray) -> NDArray[Any]:
        values = super()._read_attribute(name, rows)
        if name in self._initial_features:
            values[self._batch.user[rows] == 0] = self._initial_features[name]
        return values


class PriorityPolicy(VectorizedPolicy):
    """Shows the ads that are explored, and those whose priority reaches the pacer's threshold or `min_score`."""

    def __init__(self, policy: Any, schema: Schema, session_gap_us: int, spec: DeliverySpec, seed: int) -> None:
        super().__init__(policy, schema, session_gap_us)
        self._spec, self._seed, self.can_speculate = spec, seed, not self._counters
        self._pacer = None if spec.keep is None else Pacer(spec.keep, spec.explore)
        self._recent: tuple[Arrays, Arrays, Arrays] = {}, {}, {}  # the warm-up's last attributes, columns and draws

    def load_batch(self, batch: Batch, result: ServingResult, feedback: Values, stream: FaultyStream) -> None:
        super().load_batch(batch, result, feedback, stream)
        self._explored = draw_uniform(self._seed, "explore", batch.key) < self._spec.explore
        self._tiebreak = (draw_uniform(self._seed, "tie", batch.key) * 2**TIE_BITS).astype(np.int64)
        self._ranks, self._near_threshold = np.empty(len(batch)), result.near_threshold

    def warm_up(self, recent_count: int) -> None:
        super().warm_up(recent_count)
        current = self._attributes, self._columns, {"tiebreak": self._tiebreak}
        for recent, arrays in zip(self._recent, current, strict=True):
            for name, array in arrays.items():
                recent[name] = np.concatenate([recent.get(name, array[:0]), array[-recent_count:]])[-recent_count:]

    def start(self, scores: FloatArray) -> None:
        self._attributes, self._columns, draws = self._recent
        self._attributes["score"], self._tiebreak = scores, draws["tiebreak"]
        if self._pacer:
            self._pacer.prime(self._compute_ranks(np.arange(len(scores))))

    def find_period_end(self, start: int, end: int) -> int:
        if not self._pacer or start + self._pacer.remaining_count >= end:
            return end
        time_us = self._batch.time_us
        return int(time_us.searchsorted(time_us[start + self._pacer.remaining_count - 1], "right"))

    def _evaluate(self, rows: IntArray) -> BoolArray:
        if not self._pacer:
            return (self._policy.priority(self._create_wave(rows)) >= self._spec.min_score) | self._explored[rows]
        self._ranks[rows] = ranks = self._compute_ranks(rows)
        return (ranks >= self._pacer.threshold) | self._explored[rows]

    def _compute_ranks(self, rows: IntArray) -> FloatArray:
        return Pacer.compute_ranks(self._policy.priority(self._create_wave(rows)), self._tiebreak[rows])

    def record_decisions(self, start: int, stop: int) -> None:
        if self._pacer:
            self._near_threshold[start:stop] = self._pacer.record(self._ranks[start:stop], self._shown[start:stop])

    def finish(self) -> float | None:
        if isinstance(self._policy, PluginPolicy):
            self._policy.validate_priorities()
        return self._pacer.compute_median_threshold() if self._pacer else None
