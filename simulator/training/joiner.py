"""The joiner: a shown impression waits in the join buffer for its click, and is then emitted as a labelled example."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulator.durations import NEVER
from simulator.events import Batch, BoolArray, IntArray
from simulator.faults.injection import Episodes, FaultEffect, compute_fault_effect
from simulator.kernel import inline, kernel, specialize_kernel
from simulator.models.contract import Features, Ids, RawCells, Values, gather_features
from simulator.random import draw_uniform
from simulator.serving.server import ServingFrame
from simulator.specs import LearningSpec

# One entry for each buffered impression. Its label is computed on admission, but is not visible until it is emitted.
_ENTRY = np.dtype([("shown_us", "i8"), ("close_us", "i8"), ("flags", "i8")])
_POSITIVE, _WRONG = 1, 2
_COUNTED_IN_SIZE = 4
_TO_GUARD, _TO_TRAINER = 8, 16  # the queues that receive the label when the window closes
_TO_TRAINER_ON_CLICK = 32

_SETTINGS = [("window_us", "i8"), ("origin_us", "i8"), ("on_click", "?"), ("resend", "?")]
_COUNTERS = ("joined", "late", "lost", "size", "peak_size", "next_row", "entry_count", "closed_count", "heap_size")
_STATE = np.dtype(_SETTINGS + [(name, "i8") for name in _COUNTERS], align=True)


class JoinInput(NamedTuple):
    time_us: IntArray
    delay_us: IntArray
    shown: BoolArray
    clicked: BoolArray
    ids: Ids
    values: Values
    raw_cells: RawCells
    sampled_if_positive: BoolArray
    sampled_if_negative: BoolArray
    effects: FaultEffect


class JoinBuffer(NamedTuple):
    state: NDArray[np.void]
    entries: NDArray[np.void]
    ids: Ids
    values: Values
    raw_cells: RawCells
    heap: IntArray  # of (time, entry index), for positives that are not emitted at the close of their window


class LabelColumns(NamedTuple):
    rows: IntArray
    labels: BoolArray
    wrong_mask: BoolArray
    shown_us: IntArray
    emitted_us: IntArray


@kernel
def _advance_buffer(
    now_us: int,
    trainer_end: int,
    guard_end: int,
    source: JoinInput,
    buffer: JoinBuffer,
    to_trainer: LabelColumns,
    to_guard: LabelColumns,
) -> tuple[int, int, int]:
    """Process the events up to `now_us`. At equal times, impressions come first, then clicks, then window closes.

    Returns the earliest time of the next label, and the new end indices of the two queues.
    """
    state = buffer.state[0]
    while True:
        shown_us = _admit_impressions(now_us, source, buffer)
        through_us = min(now_us, shown_us - 1)
        trainer_end, guard_end = _emit_labels(through_us, trainer_end, guard_end, buffer, to_trainer, to_guard)
        if shown_us > now_us:
            next_us = min(_peek_times(state, buffer.entries, buffer.heap))
            return min(next_us, shown_us + (0 if state.on_click else state.window_us)), trainer_end, guard_end


@inline
def _peek_times(state: Any, entries: NDArray[np.void], heap: IntArray) -> tuple[int, int]:
    """Return the times of the next click that emits a label and of the next window close."""
    click_us = heap[0, 0] if state.heap_size else NEVER
    close_us = entries[np.uint64(state.closed_count)].close_us if state.closed_count < state.entry_count else NEVER
    return click_us, close_us


@kernel
def _admit_impressions(now_us: int, source: JoinInput, buffer: JoinBuffer) -> int:
    """Admit impressions until one is after `now_us` or depends on pending emissions, and return the time of that one.

    Long runs of admitting and of emitting are several times faster than alternating in strict time order.
    """
    time_us, delay_us, shown, clicked, ids, values, cells, sampled_if_positive, sampled_if_negative, effects = source
    states, entries, buffer_ids, buffer_values, buffer_cells, heap = buffer
    state = states[0]
    window_us, on_click = state.window_us, state.on_click
    for row in range(np.uint64(state.next_row), np.uint64(len(time_us))):
        shown_us, effect = time_us[row], effects[row if len(effects) > 1 else np.uint64(0)]
        at_limit = state.size >= min(state.peak_size, effect.capacity)
        if shown_us > now_us or (at_limit and min(_peek_times(state, entries, heap)) < shown_us):
            state.next_row = row
            return shown_us
        if not shown[row]:
            continue
        scored, admitted, joins, late = shown_us >= state.origin_us, state.size < effect.capacity, False, False
        if clicked[row]:
            if admitted:
                joins, late = _classify_click(shown_us, delay_us[row], effect, window_us, on_click)
            state.joined += scored and joins
            state.late += scored and late
            state.lost += scored and not (joins or late)
        if not admitted:
            continue

        label, close_us = joins or effect.false_click, shown_us + window_us
        early = label and on_click
        flags = _POSITIVE * label + _WRONG * (label != (clicked[row] and delay_us[row] <= window_us))
        flags += _COUNTED_IN_SIZE * scored
        if effect.crash_us > close_us:
            flags += _TO_GUARD * scored
            flags += _TO_TRAINER * (not early and (sampled_if_positive[row] if label else sampled_if_negative[row]))
        if early or (late and state.resend and not label):
            arrival_us = shown_us if effect.false_click else shown_us + delay_us[row] + effect.lag_us
            emit_us = arrival_us if early else max(arrival_us, close_us + 1)
            flags += _TO_TRAINER_ON_CLICK * (sampled_if_positive[row] and emit_us >= state.origin_us)
            _push_heap(heap, state.heap_size, emit_us, state.entry_count)
            state.heap_size += 1

        index = np.uint64(state.entry_count)
        entry = entries[index]
        entry.shown_us, entry.close_us, entry.flags = shown_us, min(close_us, effect.crash_us), flags
        for column in range(ids.shape[1]):
            buffer_ids[index, column] = ids[row, column]
        for column in range(values.shape[1]):
            buffer_values[index, column] = values[row, column]
        for column in range(cells.shape[1]):
            buffer_cells[index, column] = cells[row, column]
        state.entry_count += 1
        state.size += scored
        state.peak_size = max(state.peak_size, state.size)
    state.next_row = len(time_us)
    return NEVER


@inline
def _classify_click(shown_us: int, delay_us: int, effect: Any, window_us: int, on_click: bool) -> tuple[bool, bool]:
    """Return whether a click joins, and whether it is late. If neither, it is lost."""
    arrival_delay_us, stamped_delay_us = delay_us + effect.lag_us, delay_us + effect.skew_us
    if effect.click_lost or stamped_delay_us < 0:
        return False, False
    in_window = max(arrival_delay_us, stamped_delay_us) <= window_us
    if effect.crash_us <= shown_us + window_us:
        return in_window and on_click and shown_us + arrival_delay_us < effect.crash_us, False
    return in_window, not in_window


@kernel
def _emit_labels(
    now_us: int, trainer_end: int, guard_end: int, buffer: JoinBuffer, to_trainer: LabelColumns, to_guard: LabelColumns
) -> tuple[int, int]:
    state, entries, heap = buffer.state[0], buffer.entries, buffer.heap
    while True:
        click_us, close_us = _peek_times(state, entries, heap)
        time_us, is_close = min(click_us, close_us), close_us < click_us
        if time_us > now_us:
            return trainer_end, guard_end
        index = state.closed_count if is_close else heap[0, 1]
        entry = entries[np.uint64(index)]
        flags, entry.flags = entry.flags, entry.flags & ~_COUNTED_IN_SIZE
        label, is_wrong = flags & _POSITIVE != 0, flags & _WRONG != 0
        state.size -= flags & _COUNTED_IN_SIZE != 0
        if is_close:
            state.closed_count += 1
        else:
            state.heap_size -= 1
            _pop_heap(heap, state.heap_size)
            label, is_wrong = True, is_wrong and label  # a resent late click is not a wrong label
        if is_close and flags & _TO_GUARD:
            _write_label(to_guard, np.uint64(guard_end), index, label, is_wrong, entry.shown_us, time_us)
            guard_end += 1
        if flags & (_TO_TRAINER if is_close else _TO_TRAINER_ON_CLICK):
            _write_label(to_trainer, np.uint64(trainer_end), index, label, is_wrong, entry.shown_us, time_us)
            trainer_end += 1


@inline
def _write_label(out: LabelColumns, i: Any, row: int, label: bool, is_wrong: bool, shown_us: int, now_us: int) -> None:
    out.rows[i], out.labels[i], out.wrong_mask[i] = row, label, is_wrong
    out.shown_us[i], out.emitted_us[i] = shown_us, now_us


@kernel
def _push_heap(heap: IntArray, size: int, time_us: int, entry: int) -> None:
    """`entry` is the highest index so far, so it sorts after others with the same `time_us`."""
    while size and heap[(size - 1) // 2, 0] > time_us:
        parent = (size - 1) // 2
        heap[size, 0], heap[size, 1], size = heap[parent, 0], heap[parent, 1], parent
    heap[size, 0], heap[size, 1] = time_us, entry


@kernel
def _pop_heap(heap: IntArray, size: int) -> None:
    """Remove the root. `size` is the size after the removal."""
    node, last = 0, (heap[size, 0], heap[size, 1])
    while 2 * node + 1 < size:
        left, right = 2 * node + 1, 2 * node + 2
        child = right if (heap[right, 0], heap[right, 1]) < (heap[left, 0], heap[left, 1]) else left
        if last <= (heap[child, 0], heap[child, 1]):
            break
        heap[node, 0], heap[node, 1], node = heap[child, 0], heap[child, 1], child
    heap[node, 0], heap[node, 1] = last


class LabelBatch(NamedTuple):
    """Labelled `rows` of `features`, in the order of emission. The arrays are never overwritten."""

    features: Features
    rows: IntArray
    labels: BoolArray
    wrong_mask: BoolArray  # the labels that differ from those of a fault-free joiner
    shown_us: IntArray
    emitted_us: IntArray

    def select(self, span: slice) -> LabelBatch:
        features, rows, labels, wrong_mask, shown_us, emitted_us = self
        return LabelBatch(features, rows[span], labels[span], wrong_mask[span], shown_us[span], emitted_us[span])

    def select_between(self, after_us: int, through_us: int) -> LabelBatch:
        return self.select(slice(*self.emitted_us.searchsorted([after_us, through_us], "right")))

    @staticmethod
    def concat(batches: Sequence[LabelBatch]) -> LabelBatch:
        features = gather_features([(batch.features, batch.rows) for batch in batches])
        columns = zip(*(batch[2:] for batch in batches), strict=True)
        return LabelBatch(features, np.arange(len(features)), *map(np.concatenate, columns))


class LabelQueue:
    """The emitted labels that are not yet consumed, at the indices from `start` to `end` of `columns`."""

    def __init__(self) -> None:
        self.columns = LabelColumns._make(np.empty(0, dtype) for dtype in (np.int64, bool, bool, np.int64, np.int64))
        self.start = self.end = 0

    def get_rows(self) -> IntArray:
        return self.columns.rows[self.start : self.end]

    def reserve(self, count: int) -> None:
        """Allocate new arrays with `count` free rows. Popped batches are still views of the old ones."""
        self.columns = LabelColumns._make(_extend(column[self.start : self.end], count) for column in self.columns)
        self.start, self.end = 0, self.end - self.start

    def pop(self, features: Features, stop: int) -> LabelBatch | None:
        if stop == self.start:
            return None
        span, self.start = slice(self.start, stop), stop
        rows, labels, wrong_mask, shown_us, emitted_us = self.columns
        return LabelBatch(features, rows[span], labels[span], wrong_mask[span], shown_us[span], emitted_us[span])


class Joiner:
    """Fills two queues: a sample of the labels for the trainer, and one label for each closed window for the guard."""

    def __init__(self, spec: LearningSpec, seed: int, faults: Sequence[Episodes], origin_us: int) -> None:
        self._spec, self._seed, self._faults = spec, seed, faults
        states = np.zeros(1, _STATE)
        states[["window_us", "origin_us"]] = spec.window_us, origin_us
        states[["on_click", "resend"]] = spec.emit_on_click, spec.late_clicks == "resend"
        self._state = states[0]
        self._features = Features(np.empty((0, 0), np.int32), np.empty((0, 0), np.float32))  # a row for each entry
        heap = np.empty((0, 2), np.int64)
        self._buffer = JoinBuffer(states, np.empty(0, _ENTRY), *_get_matrices(self._features), heap)
        self._trainer_queue, self._guard_queue = LabelQueue(), LabelQueue()
        self._next_us = NEVER

    def get_counts(self) -> list[int]:
        """Return the counts of joined, late and lost clicks, and the peak size of the buffer."""
        return [int(self._state[name]) for name in ("joined", "late", "lost", "peak_size")]

    def get_trainer_due_us(self) -> int:
        """Return the earliest time at which the trainer's queue can have a label."""
        return -NEVER if self._trainer_queue.end > self._trainer_queue.start else self._next_us

    def get_guard_due_us(self) -> int:
        return -NEVER if self._guard_queue.end > self._guard_queue.start else self._next_us

    def pop_training_labels(self, through_us: int | None = None) -> LabelBatch | None:
        queue, stop = self._trainer_queue, self._trainer_queue.end
        if through_us is not None:
            stop = queue.start + int(queue.columns.emitted_us[queue.start : stop].searchsorted(through_us, "right"))
        return queue.pop(self._features, stop)

    def pop_guard_labels(self) -> LabelBatch | None:
        return self._guard_queue.pop(self._features, self._guard_queue.end)

    def load_batch(self, batch: Batch, frame: ServingFrame) -> None:
        """`advance` must have reached the end of the previous batch."""
        if self._state["entry_count"] + len(batch) > len(self._buffer.entries):
            self._reallocate_buffer(frame)
        self._state["next_row"] = 0
        matrices, masks = _get_matrices(frame), draw_sample_masks(self._spec, self._seed, batch)
        effects = compute_fault_effect(self._faults, batch, self._spec.window_us)
        source = JoinInput(batch.time_us, batch.delay_us, frame.shown, frame.clicked, *matrices, *masks, effects)
        self._arrays = source, self._buffer, self._trainer_queue.columns, self._guard_queue.columns
        self._kernel = specialize_kernel(_advance_buffer, 0, 0, 0, *self._arrays)
        self.advance(-NEVER)

    def advance(self, now_us: int) -> None:
        """Emit every label that is due by `now_us`. All impressions up to that time must have been served."""
        trainer, guard = self._trainer_queue, self._guard_queue
        self._next_us, trainer.end, guard.end = self._kernel(now_us, trainer.end, guard.end, *self._arrays)

    def _reallocate_buffer(self, frame: ServingFrame) -> None:
        """Move to a new buffer the entries whose window is open, or that a queue or the heap refers to."""
        state, old = self._state, self._buffer
        heap = old.heap[: state["heap_size"]]
        references = (self._trainer_queue.get_rows(), self._guard_queue.get_rows(), heap[:, 1])
        live_mask = np.zeros(state["entry_count"], np.bool_)
        for rows in (slice(state["closed_count"], None), *references):
            live_mask[rows] = True
        live = np.flatnonzero(live_mask)
        for rows in references:
            rows[:] = live.searchsorted(rows)
        state["closed_count"], state["entry_count"] = live.searchsorted(state["closed_count"]), len(live)

        free_count = len(frame) + len(live)  # so that a long window is not copied for every batch
        # With no live entry, `frame` provides the widths of the matrices.
        features = gather_features([(self._features if len(live) else frame, live)])
        matrices = {name: _extend(matrix, free_count) for name, matrix in vars(features).items() if matrix is not None}
        self._features = Features(**matrices)
        entries = _extend(old.entries.take(live), free_count)
        self._buffer = JoinBuffer(old.state, entries, *_get_matrices(self._features), _extend(heap, free_count))
        self._guard_queue.reserve(len(live) + free_count)
        self._trainer_queue.reserve((len(live) + free_count) * (2 if state["resend"] else 1))


def _get_matrices(features: Features) -> tuple[Ids, Values, RawCells]:
    """Return the matrices that the kernel copies. An empty one replaces None, so that it compiles only once."""
    raw_cells = np.empty((0, 0), np.int64) if features.raw_cells is None else features.raw_cells
    return features.ids, features.values, raw_cells


def _extend(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return a copy of `array` with `row_count` uninitialized rows appended."""
    extended = np.empty((len(array) + row_count, *array.shape[1:]), array.dtype)
    extended[: len(array)] = array
    return extended


def draw_sample_masks(spec: LearningSpec, seed: int, batch: Batch) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the rows that are sampled for training if positive, and if negative."""
    if spec.sample_rate < 1:
        sampled = draw_uniform(seed, "sample", batch.key) < spec.sample_rate
    else:
        sampled = np.ones(len(batch), bool)
    if spec.negative_rate == 1:
        return sampled, sampled
    return sampled, sampled & (draw_uniform(seed, "negatives", batch.key) < spec.negative_rate)
