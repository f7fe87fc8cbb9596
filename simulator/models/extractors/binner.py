"""Discretizes columns: a code for each of a category's most frequent values, and quantile bins for numeric features."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulator.events import FloatArray, IntArray
from simulator.kernel import inline, kernel
from simulator.models.contract import FeatureLayout, Features, Ids, Sample, Values

# A category's code is 0 for a rare value, 1 for a missing one, and then its rank. A missing number's bin is 0.
BIN_COUNT = 64
MIN_SUPPORT = 20
Bins = NDArray[np.uint8]


class Binner(NamedTuple):
    """Its output columns are the categories, the numeric features, and last the base model's logit."""

    codes: Bins  # by id; the last entry applies to all higher ids
    edges: Values  # by numeric column, padded with infinity

    @classmethod
    def fit(cls, sample: Sample, layout: FeatureLayout, logits: FloatArray) -> Binner:
        counts, id_columns = _count_ids(sample.ids, layout.first_columns, int(sample.ids.max(initial=0)))
        frequent = np.flatnonzero(counts[1:] >= MIN_SUPPORT) + 1
        frequent = frequent[np.lexsort((-counts[frequent], id_columns[frequent]))]
        ranks = 2 + np.arange(len(frequent)) - id_columns[frequent].searchsorted(id_columns[frequent])
        codes = np.zeros(frequent.max(initial=0) + 2, np.uint8)
        codes[0], codes[frequent] = 1, ranks * (ranks < BIN_COUNT)
        numeric_count = len(layout.numeric)
        edges = np.full((numeric_count + 1, BIN_COUNT), np.inf, np.float32)
        for row, column in zip(edges, [*sample.values.T[:numeric_count], logits.astype(np.float32)], strict=True):
            observed = np.sort(column)[: np.count_nonzero(column == column)]
            cuts = np.append(observed[:1], observed[1:][observed[1:] != observed[:-1]])
            if len(cuts) > BIN_COUNT - 1:
                # The tails get finer bins, because bursts of clicks have extreme feature values.
                quantiles = (1 - np.cos(np.linspace(0, np.pi, BIN_COUNT - 1, endpoint=False))) / 2
                cuts = np.unique(observed[(quantiles * len(observed)).astype(np.int64)])
            row[: max(len(cuts), 1)] = [-np.inf, *cuts[1:]]
        return cls(codes, edges)

    def transform(self, features: Features, rows: IntArray, logits: FloatArray) -> Bins:
        return _compute_bins(*self, features.ids, features.values, rows, logits)


@inline
def get_code(codes: Bins, id_: Any) -> Any:
    return codes[min(np.uint64(np.uint32(id_)), np.uint64(len(codes) - 1))]


@inline
def find_bin(edges: Values, column: Any, value: Any) -> Any:
    index = np.int32(0)
    for edge in range(BIN_COUNT):  # vectorized, which is faster than a binary search
        index = np.int32(index + (edges[column, edge] <= value))
    return index


@kernel
def _count_ids(ids: Ids, first_columns: IntArray, max_id: int) -> tuple[Ids, Ids]:
    """Return the row count and the column of each id."""
    counts, id_columns = np.zeros(max_id + 1, np.int32), np.zeros(max_id + 1, np.int32)
    for row in range(len(ids)):
        for column in range(len(first_columns)):
            counts[ids[row, column]] += 1
            id_columns[ids[row, column]] = first_columns[column]
    return counts, id_columns


@kernel
def _compute_bins(codes: Bins, edges: Values, ids: Ids, values: Values, rows: IntArray, logits: FloatArray) -> Bins:
    category_count, numeric_count = ids.shape[1], len(edges) - 1
    out = np.empty((len(rows), category_count + len(edges)), np.uint8)
    for i in range(len(rows)):
        for column in range(category_count):
            out[i, column] = get_code(codes, ids[rows[i], column])
        for column in range(numeric_count):
            out[i, category_count + column] = find_bin(edges, column, values[rows[i], column])
        out[i, -1] = find_bin(edges, numeric_count, np.float32(logits[i]))
    return out
