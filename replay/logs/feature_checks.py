"""Detects features that leak the label or are unique in each row, and integer features that are numeric."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from replay.binomial import compute_wilson_bound
from replay.logs.columns.decoding import CLICK, USER, VALUE
from replay.logs.rows import LogRows
from replay.logs.threads import map_in_threads
from replay.logs.values.arrays import combine_chunks, to_numpy
from replay.logs.values.hashing import hash_values
from replay.logs.values.profile import ColumnProfile, hash_lists
from simulator.durations import NEVER
from simulator.events import BoolArray, FloatArray, IntArray

_LEAK_AUC = 0.95
# Thresholds apply to the conservative confidence bound of a CTR. A range of values has the higher threshold, because
# the top of any strong numeric feature has a high CTR.
_LEAK_VALUE_CTR, _LEAK_RANGE_CTR = 0.9, 0.98
_LEAK_LOW_CTR_RATIO = 0.02  # relative to the CTR of the other impressions
# A rewarded video can have 50 times the click odds of a banner, but its CTR is still below 50%.
_LEAK_ODDS_RATIO, _LEAK_ODDS_RATIO_HIGH_CTR = 300, 25
_Z = 1.645  # one-sided 95% bound
_MIN_CLASS_SIZE = 20  # clicked and unclicked impressions that the leak checks need
_SAMPLE_ROWS, _SAMPLE_CLICKS, _MAX_SAMPLE_CELLS = 2**17, 2000, 2**23
_LOW_CARDINALITY = 20
_ID_RE = re.compile(r"id$(?<!\bbid)(?<!_bid)|(^|[^a-z])(key|code|zip|hash|no|number|idx|index|type|tier|bucket|band)$")
_SCORE_RE = re.compile(r"^[pe]_?(ctr|click)|predict|pred_|_pred$|^(model_|ml_)?score$")
_NUMERIC_RE = re.compile(
    r"price|floor|amount|cents|micros|budget|duration|distance|(^|[^a-z])"
    r"(bid|cost|e?cp[mca]|spend|usd|score|age|length|count|cnt|num|n|total|ms|secs?|seconds|minutes|hours|days)([^a-z]|$)"
)
type _Count = int | np.integer


class FeatureCheck(BaseModel):
    """Prepared logs store these fields by name."""

    leak: str | None = None  # the evidence
    is_unique: bool = False
    is_amount: bool = False  # an integer column that is numeric rather than categorical
    judged: bool = True  # whether the sample had enough clicks to detect a leak

    @property
    def exclusion_reason(self) -> str | None:
        return self.leak or ("it has a new value in each row" if self.is_unique else None)


class _ValueCounts(NamedTuple):
    values: np.ndarray  # distinct and sorted
    impressions: IntArray
    clicks: IntArray


def _count_values(values: np.ndarray, clicked: BoolArray) -> _ValueCounts:
    distinct, impressions = np.unique(values, return_counts=True)
    clicks = np.bincount(distinct.searchsorted(np.sort(values[clicked])), minlength=len(distinct))
    return _ValueCounts(distinct, impressions, clicks)


class _UserClickTotals:
    """Detects a column that aggregates each user's clicks over the whole log."""

    def __init__(self, users: np.ndarray, clicked: BoolArray) -> None:
        self._row_indices = np.flatnonzero(users)
        self._row_indices = self._row_indices[np.argsort(users[self._row_indices])]
        self._start_mask = np.diff(users[self._row_indices], prepend=np.uint64(0)) != 0
        user_indices = self._start_mask.cumsum() - 1
        self._impressions = impressions = np.bincount(user_indices)
        self._clicks = clicks = np.bincount(user_indices, clicked[self._row_indices])
        self._binomial_variance = (clicks * (impressions - clicks) / np.maximum(impressions - 1, 1)).sum()

    def find_leak(self, values: np.ndarray) -> str | None:
        """No pre-impression feature can predict a user's click count with an error below the binomial variance."""
        impressions, clicks = self._impressions, self._clicks
        # The first 1,000 rows rule out most columns cheaply.
        is_constant = all(self._is_constant(values, max_rows) for max_rows in (1000, len(values)))
        if not is_constant or min(np.count_nonzero(clicks), self._binomial_variance) < 50:
            return None
        column = np.maximum(values[self._row_indices[self._start_mask]], 0).astype(np.float64)

        def compute_residual(*predictors: np.ndarray) -> float:
            design = np.column_stack([np.ones(len(impressions)), impressions, *predictors])
            return float(np.square(clicks - design @ np.linalg.lstsq(design, clicks)[0]).sum())

        if compute_residual(column, column * impressions) < 0.5 * min(self._binomial_variance, compute_residual()):
            return "it gives each user's clicks too closely to have been known before them"
        return None

    def _is_constant(self, values: np.ndarray, max_rows: int) -> bool:
        by_user = values[self._row_indices[:max_rows]]
        return bool(((by_user[1:] == by_user[:-1]) | self._start_mask[1 : len(by_user)]).all())


def check_features(rows: LogRows, names: list[str]) -> dict[str, FeatureCheck]:
    """Check `names`, which are features or VALUE, on the log's first impressions."""
    decoder, layout = rows.decoder, rows.decoder.layout
    columns = [name for name in names if decoder.feature_columns.get(name) != USER]
    has_users, max_rows = USER in decoder.source_columns, _MAX_SAMPLE_CELLS // max(len(layout.unassigned), 1)
    tables, clicked = _read_sample(rows, [*columns, USER] if has_users else columns, max_rows)
    is_testable = bool(min(clicked.sum(), (~clicked).sum()) >= _MIN_CLASS_SIZE)

    def read_column(name: str, profile: ColumnProfile) -> np.ndarray:
        arrays = [_to_comparable(combine_chunks(table[name]), profile) for table in tables]
        return np.concatenate(arrays)[: len(clicked)]

    users = _UserClickTotals(read_column(USER, ColumnProfile("text")), clicked) if has_users and is_testable else None

    def find_leak(name: str, profile: ColumnProfile, values: np.ndarray, counts: _ValueCounts) -> str | None:
        if layout.format.is_outcome(name):
            return "a column of this name tells of what came after the ad was shown"
        if not is_testable:
            return None
        ordered = profile.kind in ("whole", "numeric")
        if evidence := _find_leak(counts, ordered, bool(_SCORE_RE.search(name))):
            return evidence
        if users and ordered:
            return users.find_leak(values)
        if profile.kind == "list" and values.any():
            members = _count_values(values[values != 0], np.broadcast_to(clicked[:, None], values.shape)[values != 0])
            return _check_odds_ratio(members.impressions, members.clicks, len(clicked), clicked.sum())
        return None

    def check_column(name: str) -> FeatureCheck:
        profile = decoder.profiles.get(name, ColumnProfile("numeric"))
        values = read_column(name, profile)
        if name == VALUE:
            return FeatureCheck(leak=_find_value_leak(np.nan_to_num(values, neginf=0), clicked, is_testable))
        counts = _count_values(values.sum(axis=1) if profile.kind == "list" else values, clicked)
        leak = find_leak(name, profile, values, counts)
        is_declared = profile.is_id or layout.format.signature_columns
        is_numeric = profile.kind == "whole" and not is_declared and _is_numeric(name, counts)
        has_unique_values = bool(np.count_nonzero(counts.impressions == 1) >= max(200, 0.99 * len(clicked)))
        is_unique = profile.kind in ("whole", "text") and not is_numeric and has_unique_values
        return FeatureCheck(leak=leak, is_unique=is_unique, is_amount=is_numeric, judged=is_testable)

    return dict.fromkeys(names, FeatureCheck()) | dict(zip(columns, map_in_threads(check_column, columns), strict=True))


def _read_sample(rows: LogRows, names: list[str], max_rows: int) -> tuple[list[pa.Table], BoolArray]:
    """Return tables that cover the start of the log, and the labels of the sample, which may be shorter."""
    tables, clicked = [], np.zeros(0, np.bool_)
    for chunk in rows.iter_chunks(min(max_rows, _SAMPLE_ROWS)):
        tables.append(table := chunk.to_table().select([CLICK, *names]))
        clicked = np.append(clicked, to_numpy(table[CLICK]) != NEVER)
        sample_size = min(max(_SAMPLE_ROWS, int(clicked.cumsum().searchsorted(_SAMPLE_CLICKS)) + 1), max_rows)
        if sample_size <= len(clicked):
            return tables, clicked[:sample_size]
    return tables, clicked


def _to_comparable(array: pa.Array, profile: ColumnProfile) -> np.ndarray:
    if profile.kind == "list":
        return hash_lists(array, "", profile.width)
    if profile.kind == "text":
        return hash_values(array, "")
    if profile.kind == "whole":
        return to_numpy(array.cast(pa.int64()), np.iinfo(np.int64).min)
    return np.nan_to_num(to_numpy(array), nan=-np.inf)


def _bound_ctr(impressions: Any, clicks: Any, z: float = -_Z) -> Any:
    """Return a confidence bound of the CTR: the lower bound, unless `z` is positive."""
    return compute_wilson_bound(clicks / impressions, impressions, z)


def _is_numeric(name: str, counts: _ValueCounts) -> bool:
    """Decide by `name`, or by a CTR that is monotonic over the quintiles of many values, which an id's is not."""
    _, impressions, clicks = counts
    if _ID_RE.search(name) or len(impressions) < 16:
        return False
    if _NUMERIC_RE.search(name):
        return True
    if len(impressions) < 200 or impressions.max() > 0.02 * impressions.sum():
        return False
    quintiles = 5 * (impressions.cumsum() - impressions) // impressions.sum()
    impressions, clicks = (np.bincount(quintiles, weights).astype(np.int64) for weights in (impressions, clicks))
    ctr, low, high = clicks / impressions, _bound_ctr(impressions, clicks, -3), _bound_ctr(impressions, clicks, 3)
    return any((np.diff(ctr[::step]) > 0).all() and low[::step][-1] > 1.5 * high[::step][0] for step in (1, -1))


def _find_value_leak(values: FloatArray, clicked: BoolArray, is_testable: bool) -> str | None:
    if values[clicked].any() and not clicked.all() and not values[~clicked].any():
        return "only clicks have one"
    return _find_leak(_count_values(values, clicked), ordered=True) if is_testable else None


def _find_leak(counts: _ValueCounts, ordered: bool, is_score: bool = False) -> str | None:
    """Return the first evidence of a leak. A model score that was rounded to 0 may legitimately have no clicks."""
    _, impressions, clicks = counts
    return (
        _check_auc(impressions, clicks, ordered)
        or _check_high_ctr_values(impressions, clicks)
        or (_check_high_ctr_range(impressions, clicks) if ordered else None)
        or _check_odds_ratio(impressions, clicks, impressions.sum(), clicks.sum())
        or (None if is_score else _check_low_ctr_values(impressions, clicks))
        or (_check_future_counts(counts) if ordered and not is_score else None)
    )


def _check_auc(impressions: IntArray, clicks: IntArray, ordered: bool) -> str | None:
    negatives = impressions - clicks
    minority_count = min(clicks.sum(), negatives.sum())
    orders = [np.arange(len(impressions))] if ordered else []
    if 10 * len(impressions) <= minority_count:  # with more values, ranking by observed CTR would overfit
        orders.append(np.argsort(clicks / impressions))
    concordant_counts = [(clicks[order] * (negatives[order].cumsum() - negatives[order] / 2)).sum() for order in orders]
    auc = 0.5 + max((abs(count / (clicks.sum() * negatives.sum()) - 0.5) for count in concordant_counts), default=0)
    if auc - np.sqrt(auc * (1 - auc) / minority_count) < _LEAK_AUC:
        return None
    return f"alone it ranks the clicks with AUC {auc:.3f}"


def _check_high_ctr_values(impressions: IntArray, clicks: IntArray) -> str | None:
    threshold = _adjust_threshold(_LEAK_VALUE_CTR, impressions, clicks)
    high_mask = _bound_ctr(impressions, clicks) >= threshold
    # A rare placement, or a few of many ads, may legitimately have a CTR near 1, so require many clicks.
    min_clicks = min(0.01 * clicks.sum(), 200) if len(impressions) <= _LOW_CARDINALITY else 0.05 * clicks.sum()
    if clicks[high_mask].sum() >= min_clicks:
        value_count = "one" if high_mask.sum() == 1 else high_mask.sum()
        condition = f"with {value_count} of its values"
        return _format_evidence(condition, impressions[high_mask].sum(), clicks[high_mask].sum())
    mode = impressions.argmax()
    other_impressions, other_clicks = (counts.sum(keepdims=True) - counts[mode] for counts in (impressions, clicks))
    if other_impressions[0] and (
        _bound_ctr(other_impressions, other_clicks) >= threshold
        or _check_odds_ratio(other_impressions, other_clicks, impressions.sum(), clicks.sum())
    ):
        return _format_evidence("without its usual value", other_impressions[0], other_clicks[0])
    return None


def _check_high_ctr_range(impressions: IntArray, clicks: IntArray) -> str | None:
    threshold = _adjust_threshold(_LEAK_RANGE_CTR, impressions, clicks)
    for tail, step in (("lowest", 1), ("highest", -1)):
        tail_impressions, tail_clicks = impressions[::step].cumsum(), clicks[::step].cumsum()
        index = tail_clicks.searchsorted(clicks.sum() / 4)
        if _bound_ctr(tail_impressions[index], tail_clicks[index]) >= threshold:
            return _format_evidence(f"with its {tail} values", tail_impressions[index], tail_clicks[index])
    return None


def _check_odds_ratio(impressions: IntArray, clicks: IntArray, row_count: _Count, click_count: _Count) -> str | None:
    """Detect a value that nearly implies a click, as a conversion does despite a few view-through conversions."""
    frequent_mask = (clicks >= max(0.05 * click_count, 10)) & (impressions < row_count)
    impressions, clicks = impressions[frequent_mask], clicks[frequent_mask]
    ctr, other_ctr = _bound_ctr(impressions, clicks), _bound_ctr(row_count - impressions, click_count - clicks, _Z)
    min_ratio = np.where(ctr >= 0.5, _LEAK_ODDS_RATIO_HIGH_CTR, _LEAK_ODDS_RATIO)
    leaks = np.flatnonzero(ctr * (1 - other_ctr) >= min_ratio * other_ctr * (1 - ctr))
    return _format_evidence("with one of its values", impressions[leaks[0]], clicks[leaks[0]]) if len(leaks) else None


def _check_low_ctr_values(impressions: IntArray, clicks: IntArray) -> str | None:
    """Detect a frequent value that rules out a click, such as "not viewable"."""
    for index in np.flatnonzero((impressions >= 0.05 * impressions.sum()) & (impressions < impressions.sum())):
        other_ctr = (clicks.sum() - clicks[index]) / (impressions.sum() - impressions[index])
        if _bound_ctr(impressions[index], clicks[index], _Z) <= _LEAK_LOW_CTR_RATIO * other_ctr:
            return _format_evidence("with one of its values", impressions[index], clicks[index])
    return None


def _check_future_counts(counts: _ValueCounts) -> str | None:
    """Detect a click count or rate that includes the future: it is never 0 in a clicked row."""
    _, impressions, clicks = (column[counts.values >= 0] for column in counts)
    if len(impressions) < 2 or 0 not in counts.values or clicks[0]:
        return None
    near_zero = slice(1, 2 + int(clicks.cumsum().searchsorted(_MIN_CLASS_SIZE)))
    if impressions[0] * _bound_ctr(impressions[near_zero].sum(), clicks[near_zero].sum()) < _MIN_CLASS_SIZE:
        return None
    return _format_evidence("it seems to count clicks yet to come, since where it is 0", impressions[0], 0)


def _adjust_threshold(threshold: float, impressions: IntArray, clicks: IntArray) -> float:
    """Move a CTR `threshold` towards 1 if the overall CTR is above 60%."""
    return float(1 - (1 - threshold) * min(1, 2.5 * (1 - clicks.sum() / impressions.sum())))


def _format_evidence(condition: str, impressions: _Count, clicks: _Count) -> str:
    return f"{condition}, {clicks:,} of {impressions:,} impressions were clicked"
