"""Boosted trees: fitted by LightGBM on binned columns, and evaluated with bit masks.

Each (column, bin) has a mask for each tree, of the leaves that remain reachable. A row ANDs the masks of its columns,
one cache line of trees at a time. The lowest remaining bit of each tree's mask is the row's leaf.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray
lazy import lightgbm

from simulator.events import BoolArray, FloatArray, IntArray, ensure_capacity
from simulator.kernel import inline, kernel
from simulator.models.contract import FeatureLayout, Features, Ids, Values, compute_label_logits
from simulator.models.extractors.binner import BIN_COUNT, MIN_SUPPORT, Binner, Bins, find_bin, get_code
from simulator.models.extractors.contract import Extractor, FittingRows, create_head
from simulator.models.linear import ACCUMULATOR, WEIGHT, Linear, WeightTable, scalar_sigmoid
from simulator.specs import Hyperparameters

_MAX_COLUMNS = 48  # that trees over a base model may split on, in addition to its logit


class Forest(Extractor):
    def __init__(
        self, parameters: Hyperparameters, layout: FeatureLayout, rows: FittingRows, shrinkage: float | None = None
    ) -> None:
        """Fit trees on top of `rows.logits`. `shrinkage` is LightGBM's learning rate; None derives it from `trees`."""
        self.binner = Binner.fit(rows, layout, rows.logits)
        bins = self.binner.transform(rows, np.arange(len(rows)), rows.logits)
        self._candidates = _select_candidates(bins, rows)
        category_count = int(self._candidates.searchsorted(len(layout.categories)))
        booster = train_booster(bins[:, self._candidates], category_count, rows, parameters, shrinkage)
        trees = booster.dump_model()["tree_info"] if booster else []
        mask_type = np.uint16 if parameters.leaves <= 16 else np.uint32 if parameters.leaves <= 32 else np.uint64
        self.leaf_values = np.zeros((len(trees), parameters.leaves))
        self._hessians = np.zeros_like(self.leaf_values)
        self._gain = np.zeros(bins.shape[1])
        line_width = _CACHE_LINE_BITS // np.iinfo(mask_type).bits  # in trees
        line_count = -(-len(trees) // line_width)
        masks = np.full((bins.shape[1], BIN_COUNT, line_count * line_width), np.iinfo(mask_type).max, mask_type)
        for tree_index, tree in enumerate(trees):
            self._parse_node(tree["tree_structure"], tree_index, masks)
        used = np.flatnonzero(self._gain[:-1]).astype(np.uint32)
        by_line = masks[[*used, -1]].reshape(len(used) + 1, BIN_COUNT, line_count, line_width).transpose(2, 0, 1, 3)
        numeric_start = len(layout.categories)
        columns = used[used < numeric_start], used[used >= numeric_start] - numeric_start
        self._lookup: Lookup = (*self.leaf_values.shape, *self.binner, *columns, np.ascontiguousarray(by_line))

    def fit_head(self, parameters: Hyperparameters, rows: FittingRows) -> Linear:
        """Return a head whose weights are the leaf values."""
        head = create_head(parameters, category_count=len(self.leaf_values), rate_scale=min(4 / parameters.trees, 1))
        slots = slice(head.id_base + 1, head.id_base + 1 + self.leaf_values.size)
        head.table = ensure_capacity(head.table, slots.stop + 1)
        head.table[slots, WEIGHT], head.table[slots, ACCUMULATOR] = self.leaf_values.ravel(), self._hessians.ravel()
        return head

    def _parse_node(self, node: dict[str, Any], tree: int, masks: Masks) -> int:
        """Apply the splits of a subtree to `masks`, and return the bits of its leaves."""
        if "split_feature" not in node:
            leaf = node.get("leaf_index", 0)
            self.leaf_values[tree, leaf] = node["leaf_value"]
            self._hessians[tree, leaf] = node.get("leaf_weight", 0)
            return 1 << leaf
        left, right = (self._parse_node(node[side], tree, masks) for side in ("left_child", "right_child"))
        if node["decision_type"] == "==":
            goes_left = np.zeros(BIN_COUNT, np.bool_)
            goes_left[[int(code) for code in str(node["threshold"]).split("||")]] = True
        else:
            goes_left = np.arange(BIN_COUNT) <= node["threshold"]
        mask_type, column = masks.dtype.type, self._candidates[node["split_feature"]]
        masks[column, :, tree] &= np.where(goes_left, ~mask_type(right), ~mask_type(left))
        self._gain[column] += node["split_gain"]
        return left | right

    def extract(self, features: Features, rows: IntArray, logits: FloatArray) -> Features:
        """Return each row's leaf in each tree, numbered from 1 across the forest in the order of `leaf_values`."""
        leaves = _find_leaves(self._lookup, features.ids, features.values, rows, logits)
        return Features(leaves, features.values)

    def predict(self, head: Linear, features: Features, rows: IntArray, logits: FloatArray) -> FloatArray:
        """One fused kernel that does not materialize the leaves, because serving makes many small calls."""
        ids, values = features.ids, features.values
        _score_leaves(self._lookup, head.table, head.id_base, head.intercept, ids, values, rows, logits)
        return logits

    def compute_importance(self, head: Linear | None, features: Features) -> dict[str, FloatArray]:
        return {"gain": self._gain[:-1]}


def _select_candidates(bins: Bins, sample: FittingRows) -> IntArray:
    """Return the columns that the trees may split on. The cost of boosting is proportional to their count.

    A base model has already used every column, so trees over it get only those with the highest chi-square statistic.
    """
    if bins.shape[1] <= _MAX_COLUMNS + 1 or not np.ptp(sample.logits):
        return np.arange(bins.shape[1])
    rows, clicks = _compute_histograms(bins[:, :-1], sample.labels)
    rate = np.clip(sample.labels.mean(), 1e-6, 1 - 1e-6)
    excess = ((clicks - rate * rows) ** 2 / (np.maximum(rows, 1) * rate * (1 - rate)) - (rows > 0)).sum(axis=1)
    return np.append(np.sort(np.argsort(-excess, kind="stable")[:_MAX_COLUMNS]), bins.shape[1] - 1)


@kernel
def _compute_histograms(bins: Bins, labels: BoolArray) -> IntArray:
    counts = np.zeros((2, bins.shape[1], BIN_COUNT), np.int64)
    for row in range(len(bins)):
        for column in range(bins.shape[1]):
            counts[0, column, bins[row, column]] += 1
            counts[1, column, bins[row, column]] += labels[row]
    return counts


def train_booster(
    bins: Bins, category_count: int, sample: FittingRows, parameters: Hyperparameters, shrinkage: float | None = None
) -> Any:
    """Return a LightGBM booster, or None if a class has under 10 rows. The category columns of `bins` come first."""
    if not 10 <= np.count_nonzero(sample.labels) <= len(sample) - 10:
        return None
    settings = {
        "objective": "binary",
        "num_leaves": parameters.leaves,
        "learning_rate": shrinkage or min(2 / parameters.trees**0.5, 0.4),
        "max_bin": 2 * BIN_COUNT,
        "min_data_in_bin": 1,
        "min_data_in_leaf": MIN_SUPPORT,
        "min_sum_hessian_in_leaf": 3.0,
        # The residuals of a base model are mostly noise.
        "lambda_l2": 200.0 if np.ptp(sample.logits) else 10.0,
        "max_cat_to_onehot": BIN_COUNT + 1,
        "max_delta_step": 3.0,
        "feature_pre_filter": False,
        "enable_bundle": False,
        "use_missing": False,
        "deterministic": True,
        "force_row_wise": True,
        "num_threads": 1,
        "verbosity": -1,
    }
    # The columns are already binned. A reference dataset with each bin once saves LightGBM from sorting the sample.
    create_dataset = partial(lightgbm.Dataset, categorical_feature=list(range(category_count)), params=settings)
    reference = create_dataset(np.repeat(np.arange(BIN_COUNT, dtype=np.float32)[:, None], bins.shape[1], axis=1))
    offsets = compute_label_logits(sample.logits, sample.label_bias)
    dataset = create_dataset(bins.astype(np.float32), sample.labels.astype(np.float32), reference, init_score=offsets)
    return lightgbm.train(settings, dataset, parameters.trees, keep_training_booster=True)


_CACHE_LINE_BITS = 512
Masks = NDArray[np.unsignedinteger]
_BLOCK_ROWS = 32  # rows that pass through each stage together, so that their memory loads overlap
# The tree count; the maximum leaves of a tree; a binner's codes and edges; the category and numeric columns that some
# tree splits on; and the masks, with the shape (cache lines, those columns and then the base logit, bins, trees in a
# line). A named tuple is slower to pass.
Lookup = tuple[int, int, Bins, Values, NDArray[np.uint32], NDArray[np.uint32], Masks]


@intrinsic
def _and_lines(_: Any, lines: Any, base: Any, offsets: Any, out: Any, out_index: Any) -> Any:
    """Store the AND of `lines[base + offsets]` at `out_index`. Plain Numba does not keep a line in vector registers."""
    line = ir.VectorType(ir.IntType(64), _CACHE_LINE_BITS // 64)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lines, offsets, out = (context.make_array(signature.args[k])(context, builder, args[k]) for k in (0, 2, 3))

        def get_pointer(array: Any, index: Any) -> Any:
            return builder.gep(builder.bitcast(array.data, line.as_pointer()), [index])

        total = cgutils.alloca_once_value(builder, ir.Constant(line, [-1] * line.count))
        with cgutils.for_range(builder, offsets.nitems) as loop:
            index = builder.add(args[1], builder.load(builder.gep(offsets.data, [loop.index])))
            builder.store(builder.and_(builder.load(total), builder.load(get_pointer(lines, index), align=1)), total)
        builder.store(builder.load(total), get_pointer(out, args[4]), align=1)

    return types.void(lines, base, offsets, out, out_index), codegen


@inline
def _allocate_buffers(masks: Masks) -> tuple[IntArray, Masks]:
    offsets = np.empty((_BLOCK_ROWS, masks.shape[1]), np.int64)
    return offsets, np.empty((_BLOCK_ROWS, len(masks) * masks.shape[3]), masks.dtype)


@inline
def _mask_block(
    lookup: Lookup,
    ids: Ids,
    values: Values,
    rows: IntArray,
    logits: FloatArray,
    start: int,
    offsets: IntArray,
    reachable: Masks,
) -> int:
    """Fill `reachable` with the leaf masks of the block of rows at `start`, and return the block's row count."""
    _, _, codes, edges, categories, numeric, masks = lookup
    row_count, last = min(len(rows) - start, _BLOCK_ROWS), masks.shape[1] - 1
    for i in range(row_count):
        row = np.uint64(rows[start + i])
        for k in range(len(categories)):
            offsets[i, k] = BIN_COUNT * k + get_code(codes, ids[row, categories[k]])
        for k in range(len(numeric)):
            column = len(categories) + k
            offsets[i, np.uint64(column)] = BIN_COUNT * column + find_bin(edges, numeric[k], values[row, numeric[k]])
        offsets[i, last] = BIN_COUNT * last + find_bin(edges, len(edges) - 1, np.float32(logits[start + i]))
    for i in range(row_count):
        for line in range(len(masks)):
            _and_lines(masks, line * masks.shape[1] * BIN_COUNT, offsets[i], reachable, i * len(masks) + line)
    return row_count


@kernel
def _find_leaves(lookup: Lookup, ids: Ids, values: Values, rows: IntArray, logits: FloatArray) -> Ids:
    tree_count, max_leaves = lookup[:2]
    offsets, reachable = _allocate_buffers(lookup[-1])
    out = np.empty((len(rows), tree_count), np.int32)
    for start in range(0, len(rows), _BLOCK_ROWS):
        for i in range(_mask_block(lookup, ids, values, rows, logits, start, offsets, reachable)):
            for tree in range(tree_count):
                out[np.uint64(start + i), tree] = 1 + tree * max_leaves + trailing_zeros(reachable[i, tree])
    return out


@kernel
def _score_leaves(
    lookup: Lookup,
    table: WeightTable,
    id_base: int,
    intercept: float,
    ids: Ids,
    values: Values,
    rows: IntArray,
    logits: FloatArray,
) -> None:
    """Add a head's weights for each row's leaves to `logits`, then apply the sigmoid in place."""
    tree_count, max_leaves = lookup[:2]
    offsets, reachable = _allocate_buffers(lookup[-1])
    weights = table[id_base + 1 :, WEIGHT]
    for start in range(0, len(rows), _BLOCK_ROWS):
        for i in range(_mask_block(lookup, ids, values, rows, logits, start, offsets, reachable)):
            logit = table[0, WEIGHT]
            for tree in range(tree_count):
                logit += weights[np.uint64(tree * max_leaves) + trailing_zeros(np.uint64(reachable[i, tree]))]
            logits[start + i] += intercept + logit
    for i in range(len(rows)):
        logits[i] = scalar_sigmoid(logits[i])
