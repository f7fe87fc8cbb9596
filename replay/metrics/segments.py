"""Arm metrics and comparisons within each segment, with significance tests adjusted for multiple comparisons."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replay.metrics.aggregates import CLICKS, REVENUE, ROWS, SHOWN, PerSeed
from replay.metrics.registry import TESTED_METRICS, compute_rates, to_finite
from replay.metrics.resampling import PairedSums, compute_p_value, pair_by_seed, select_significant
from replay.metrics.schema import MIN_CLICKS, Comparison, Segment, SegmentArm, SegmentComparison
from replay.metrics.segmenting import USER_COLUMN
from simulator.events import FloatArray


class _SegmentTest(NamedTuple):
    """A comparison within a segment, with the p-values of its changes against zero and against the other traffic."""

    segment: int
    comparison: SegmentComparison
    from_zero: dict[str, float]
    from_rest: dict[str, float]


@np.errstate(all="ignore")
def compute_segments(arms: Mapping[str, PerSeed], comparisons: Sequence[Comparison]) -> list[Segment]:
    first = next(iter(arms.values()))[0]
    segments = {}
    for index, (column, kind, value) in enumerate(first.segment_labels.tolist()):
        row_count = round(first.by_segment[index, :, ROWS].sum())
        if row_count and (column != USER_COLUMN or first.user_count):
            segments[index] = Segment(
                column=column,
                value=value if kind == "value" else None,
                kind=kind,
                opportunities=row_count,
                arms={name: _compute_segment_arm(runs, index) for name, runs in arms.items()},
                comparisons=[],
            )
    if not segments:
        return []

    tests = [test for overall in comparisons for test in _iter_tests(overall, arms, list(segments))]
    significant = _select_significant_keys([test.from_zero for test in tests])
    stands_out = _select_significant_keys([test.from_rest for test in tests])
    for index, test in enumerate(tests):
        update = {"significant": significant[index], "stands_out": stands_out[index]}
        segments[test.segment].comparisons.append(test.comparison.model_copy(update=update))
    return list(segments.values())


def _select_significant_keys(groups: list[dict[str, float]]) -> list[list[str]]:
    """Return the significant keys of each group of p-values, adjusted for the tests of all `groups`."""
    selected = select_significant({(index, key): p for index, group in enumerate(groups) for key, p in group.items()})
    return [[key for key in group if (index, key) in selected] for index, group in enumerate(groups)]


def _compute_segment_arm(runs: PerSeed, segment: int) -> SegmentArm:
    by_segment = np.mean([run.by_segment[: segment + 1].sum(axis=1) for run in runs], axis=0)
    sums = by_segment[segment]
    # Rounding the cumulative sums keeps a column's counts summing to the arm's when seeds are averaged.
    column = by_segment[runs[0].segment_labels[: segment + 1, 0] == runs[0].segment_labels[segment, 0]]
    counts = column.sum(axis=0).round() - column[:-1].sum(axis=0).round()
    return SegmentArm(
        shown=int(counts[SHOWN]),
        clicks=int(counts[CLICKS]),
        revenue=to_finite(sums[REVENUE]) if runs[0].has_value else None,
        **compute_rates(sums),
    )


def _iter_tests(overall: Comparison, arms: Mapping[str, PerSeed], segments: list[int]) -> Iterator[_SegmentTest]:
    pairs = pair_by_seed(arms[overall.arm], arms[overall.against])
    variants = (False, True) if overall.fatigue_corrected else (False,)
    totals = [PairedSums.from_pairs(pairs, overall.volume, corrected) for corrected in variants]
    for segment in segments:
        subsets = [PairedSums.from_pairs(pairs, overall.volume, corrected, segment) for corrected in variants]
        complements = list(map(PairedSums.subtract, totals, subsets, strict=True))
        changes = subsets[-1].estimate_tested_changes()
        sums = np.mean([[run.by_segment[segment].sum(axis=0) for run in pair] for pair in pairs], axis=0)
        too_few_clicks = round(sums[:, CLICKS].min()) < MIN_CLICKS
        from_zero, from_rest = {}, {}
        for metric in TESTED_METRICS:
            if too_few_clicks or not changes[metric.change_key]:
                continue
            inside = [subset.compute_changes(metric) for subset in subsets]
            min_variance = subsets[0].compute_min_variance(metric)
            from_zero[metric.change_key] = _compute_joint_p_value(inside, min_variance)
            if complements[0].sums[0][:, 0, CLICKS].min() >= MIN_CLICKS:
                outside = [complement.compute_changes(metric) for complement in complements]
                differences = list(map(list, np.subtract(inside, outside)))
                from_rest[metric.change_key] = _compute_joint_p_value(differences, min_variance)
        comparison = SegmentComparison(
            arm=overall.arm,
            against=overall.against,
            **changes,
            shown_change=to_finite(sums[0, SHOWN] / sums[1, SHOWN] - 1),
            too_few_clicks=too_few_clicks,
            significant=[],
            stands_out=[],
        )
        yield _SegmentTest(segment, comparison, from_zero, from_rest)


def _compute_joint_p_value(variants: list[list[FloatArray]], min_variance: float) -> float:
    """A change is significant only if it is so, with the same sign, in every one of `variants`."""
    signs = {np.sign(sum(change[0] for change in changes)) for changes in variants}
    return max(compute_p_value(changes, min_variance) for changes in variants) if len(signs) == 1 else 1.0
