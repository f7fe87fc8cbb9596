"""The conformance test for a policy. It detects contract violations that a run cannot."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from policies.contract import Priority, Rule, Wave

_AD_COUNT = 300


def check_policy(policy: Priority | Rule, columns: Mapping[str, ArrayLike] | None = None) -> None:
    """Raise AssertionError, naming the violation, unless `policy` is pure, row-wise and returns one value per ad.

    `columns`, which may be a DataFrame, holds sample values of each column that the policy reads.
    """
    rng, is_rule = np.random.default_rng(0), hasattr(policy, "show")

    @cache
    def sample_attribute(name: str) -> NDArray[Any]:
        if name in ("score", "value"):
            return rng.random(_AD_COUNT)
        if name == "time_us":
            return rng.integers(0, 2**51, _AD_COUNT)
        if name in getattr(policy, "counts", ()):
            return rng.poisson(2, _AD_COUNT)
        feature = rng.poisson(2, _AD_COUNT) / (20 if name.endswith("rate") else 1)
        feature[rng.random(_AD_COUNT) < 0.3] = np.nan if "seconds" in name or name.endswith("rate") else 0
        if not is_rule:
            feature[::10] = np.nan  # anonymous impressions
        return feature

    @cache
    def sample_column(name: str) -> NDArray[Any]:
        _require(name in getattr(policy, "columns", ()), f"list {name!r} in its `columns` to read it")
        if columns is None or name not in columns:
            raise ValueError(f"Pass sample values of {name}, as in check_policy(policy, {{{name!r}: [...]}}).")
        return rng.choice(np.asarray(columns[name]), _AD_COUNT)

    def evaluate(rows: NDArray[np.int64]) -> NDArray[np.float64]:
        wave = Wave(rows, lambda name, rows: sample_attribute(name)[rows], lambda name, rows: sample_column(name)[rows])
        output = np.asarray(getattr(policy, "show" if is_rule else "priority")(wave))
        _require(output.shape == rows.shape, f"return one {'boolean' if is_rule else 'number'} for each ad")
        _require((output.dtype == bool) == is_rule, "return booleans from show(wave), or numbers from priority(wave)")
        output = output.astype(np.float64)
        _require(not np.isnan(output).any(), "not return NaN, even where a feedback feature is NaN")
        return output

    rows = np.arange(_AD_COUNT)
    batch_output = evaluate(rows)
    _require(np.array_equal(evaluate(rows), batch_output), "be deterministic: no state, and no random draws")
    row_outputs = np.concatenate([evaluate(row) for row in rows[:, None]])
    _require(np.allclose(row_outputs, batch_output, rtol=1e-12, atol=0), "compute each result from its own row only")


def _require(condition: bool, requirement: str) -> None:
    if not condition:
        raise AssertionError(f"A policy must {requirement}.")
