"""Fits the effect of exposure on clicks, for each plausible half-life. docs/statistics.md explains the method.

The log click rate is the sum of a fixed effect for the visit, linear splines in exposure and in elapsed minutes, and
a multiple of the ad score. The parameters are the splines' values at their knots, and that multiple.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.metrics.aggregates import BUCKET_COUNT
from replay.metrics.fatigue.histories import HALF_LIVES_US, Visits
from replay.metrics.fatigue.sample import SampledRows
from simulator.durations import MINUTE
from simulator.events import BoolArray, FloatArray, IntArray
from simulator.kernel import inline, kernel

# Prior standard deviations of a spline's step between knots: the component common to all steps, and each step's own.
_SHARED_STEP_SD, _INDEPENDENT_STEP_SD = 0.12, 0.2
_TOLERANCE = 2.0  # Newton's method stops after a step that is predicted to gain less log likelihood than this
_MAX_STEPS = 10
_MIN_ODDS = 0.02  # relative to the most probable half-life
_EARLY_KNOT = 4

EXPOSURE_KNOTS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 14, 20, 40.0])
MINUTE_KNOTS = np.array([0, 0.5, 1, 2, 4, 8, 16, 32, 128.0])
_MINUTE_OFFSET, PARAMETER_COUNT = len(EXPOSURE_KNOTS), len(EXPOSURE_KNOTS) + len(MINUTE_KNOTS) + 1
_EXPOSURE_BLOCK, _MINUTE_BLOCK = slice(0, _MINUTE_OFFSET), slice(_MINUTE_OFFSET, PARAMETER_COUNT - 1)
_TERM_COUNT = 5  # the number of parameters in one row's log rate

KnotPositions = NDArray[np.float32]  # a knot's index, plus the fraction of the distance to the next


class Curve(NamedTuple):
    """The fit for one half-life."""

    half_life_index: int  # into HALF_LIVES_US
    probability: float
    coefficients: FloatArray  # at EXPOSURE_KNOTS
    influence: FloatArray  # shape (buckets, knots): each bucket's influence on `coefficients`; they sum to 0
    probability_influence: FloatArray  # shape (buckets,)


class FatigueFit(NamedTuple):
    curves: list[Curve]
    click_count: int
    error_inflation: float  # the factor by which fitting elapsed time inflates the curve's standard error

    def average_curves(self, statistics: list[FloatArray]) -> FloatArray:
        """Return the posterior mean of `statistics`, which has one array for each curve."""
        return np.tensordot([curve.probability for curve in self.curves], statistics, 1)

    def compute_influence(self, statistics: list[FloatArray], gradients: list[FloatArray]) -> FloatArray:
        """Return each bucket's influence on the posterior mean of n statistics. Its squares sum to the variance.

        For each curve, `gradients` has the gradient of its `statistics` in the coefficients, of shape (knots, n).
        """
        mean, influence = self.average_curves(statistics), np.zeros((BUCKET_COUNT, len(statistics[0])))
        for curve, statistic, gradient in zip(self.curves, statistics, gradients, strict=True):
            influence += curve.probability * curve.influence @ gradient
            influence += np.outer(curve.probability_influence, statistic - mean)
        return influence


class _Solution(NamedTuple):
    parameters: FloatArray
    scores: FloatArray
    inverse: FloatArray  # of the negated Jacobian plus the prior precision
    log_evidence: float  # by Laplace's approximation
    dispersion: float  # the overdispersion factor, such as from bursts of clicks; at least 1


def fit_fatigue(rows: SampledRows, ad_score: NDArray[np.float32], visits: Visits) -> FatigueFit:
    clicked, ad_score = rows.clicked[visits.rows], ad_score[visits.rows]
    bucket = rows.bucket[visits.rows[visits.starts[:-1]]]
    minutes, click_minutes = (
        locate_on_knots((elapsed_us / MINUTE).astype(np.float32), MINUTE_KNOTS)
        for elapsed_us in (visits.imputed_elapsed_us, visits.click_elapsed_us)
    )
    click_rows, precision = np.flatnonzero(clicked), _compute_prior_precision()

    # The half-lives are weighted on outcome-independent exposure, since only that has a likelihood.
    designs, solutions, start = [], [], np.append(np.zeros(PARAMETER_COUNT - 1), 1)
    for levels in visits.independent_exposure:
        exposure = locate_on_knots(levels, EXPOSURE_KNOTS)
        click_columns = exposure[click_rows], minutes[click_rows]
        designs.append(Design(visits.starts, bucket, clicked, ad_score, exposure, minutes, *click_columns))
        solutions.append(_solve_equations(designs[-1], precision, start))
        start = solutions[-1].parameters
    evidence = np.array([solution.log_evidence for solution in solutions])
    odds = np.exp((evidence - evidence.max()) / solutions[evidence.argmax()].dispersion)
    likely_indices = np.flatnonzero(odds >= _MIN_ODDS)

    # The variance from the prior and from the half-life belongs to no user. It is distributed over the buckets as
    # fixed noise with that variance, so that the jackknife includes it.
    used_mask = np.bincount(rows.bucket, minlength=BUCKET_COUNT) > 0
    noise, curves = _draw_noise(used_mask), []
    prior_scores = noise[:, :PARAMETER_COUNT] @ np.linalg.cholesky(precision).T
    for index, probability in zip(likely_indices, odds[likely_indices] / odds[likely_indices].sum(), strict=True):
        click_exposure = locate_on_knots(visits.click_exposure[index], EXPOSURE_KNOTS)
        design = designs[index]._replace(click_exposure=click_exposure, click_minutes=click_minutes)
        parameters, scores, inverse, *_ = _solve_equations(design, precision, solutions[index].parameters)
        scores[used_mask] -= scores.sum(axis=0) / max(int(used_mask.sum()), 1)
        influence = (scores + prior_scores) @ inverse[_EXPOSURE_BLOCK].T
        probability_influence = np.sqrt(probability) * noise[:, PARAMETER_COUNT + index]
        curves.append(Curve(int(index), probability, parameters[_EXPOSURE_BLOCK], influence, probability_influence))
    return FatigueFit(curves, len(click_rows), _compute_error_inflation(solutions[evidence.argmax()].inverse))


def _compute_error_inflation(covariance: FloatArray) -> float:
    """Evaluated for the effect of the first ads, where most of a log's rows are."""
    contrast = np.eye(PARAMETER_COUNT)[_EARLY_KNOT] - np.eye(PARAMETER_COUNT)[0]
    variance, cross_covariance = contrast @ covariance @ contrast, contrast @ covariance[:, _MINUTE_BLOCK]
    explained = cross_covariance @ np.linalg.inv(covariance[_MINUTE_BLOCK, _MINUTE_BLOCK]) @ cross_covariance
    return float(np.sqrt(variance / (variance - explained)))


def _solve_equations(design: Design, precision: FloatArray, parameters: FloatArray) -> _Solution:
    """Use Newton's method, with each step limited to 1 in every parameter."""
    for _ in range(_MAX_STEPS):
        likelihood, scores, information = evaluate_equations(parameters, design)
        gradient, inverse = scores.sum(axis=0) - precision @ parameters, np.linalg.inv(information + precision)
        step = inverse @ gradient
        peak = likelihood + (gradient @ step - parameters @ precision @ parameters) / 2
        parameters = parameters + step / max(np.abs(step).max(), 1)
        if abs(gradient @ step) / 2 < _TOLERANCE:
            break
    dispersion = np.trace(inverse @ scores.T @ scores) / max(np.trace(inverse @ information), 1)
    return _Solution(parameters, scores, inverse, peak + np.linalg.slogdet(inverse)[1] / 2, max(dispersion, 1))


def _compute_prior_precision() -> FloatArray:
    """The prior has mean 0. Each spline's first value is fixed near 0, since the visit's effect would absorb it."""
    covariance = np.eye(PARAMETER_COUNT) * 4
    for block in (_EXPOSURE_BLOCK, _MINUTE_BLOCK):
        steps = np.arange(block.stop - block.start)
        shared = np.outer(steps, steps) * _SHARED_STEP_SD**2
        covariance[block, block] = 0.01 + shared + np.minimum.outer(steps, steps) * _INDEPENDENT_STEP_SD**2
    return np.linalg.inv(covariance)


def _draw_noise(used_mask: BoolArray) -> FloatArray:
    """Return unit-norm columns that sum to 0 over the even buckets and over the odd, which are compared as halves."""
    signs = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), (BUCKET_COUNT, PARAMETER_COUNT + len(HALF_LIVES_US)))
    noise = signs * used_mask[:, None]
    for half in (slice(0, None, 2), slice(1, None, 2)):
        noise[half][used_mask[half]] -= noise[half].sum(axis=0) / max(int(used_mask[half].sum()), 1)
    return noise / np.linalg.norm(noise, axis=0).clip(min=1)


class Design(NamedTuple):
    starts: IntArray  # of the visits
    bucket: NDArray[np.int16]  # of each visit
    clicked: BoolArray
    ad_score: NDArray[np.float32]
    exposure: KnotPositions  # outcome-independent, of each row
    minutes: KnotPositions
    click_exposure: KnotPositions  # real, of each click
    click_minutes: KnotPositions


@kernel
def locate_on_knots(values: NDArray[np.float32], knots: FloatArray) -> KnotPositions:
    """Return the position of each of `values` among `knots`. Values beyond the last knot are clipped."""
    positions, slopes = np.zeros(len(values), np.float32), (1 / (knots[1:] - knots[:-1])).astype(np.float32)
    for knot in range(len(slopes)):
        start, max_fraction = np.float32(knots[knot]), np.float32(1 if knot + 1 < len(slopes) else 0.999)
        for row in range(len(values)):
            positions[row] += min(max((values[row] - start) * slopes[knot], np.float32(0)), max_fraction)
    return positions


@inline
def _compute_terms(exposure: float, minutes: float, ad_score: float) -> tuple[tuple[np.uint64, ...], tuple[float, ...]]:
    """Return the indices of the parameters in a row's log rate, ascending, and their factors."""
    knot, minute, one = np.uint64(exposure), np.uint64(minutes), np.uint64(1)
    fraction, minute_fraction = exposure - np.float64(knot), minutes - np.float64(minute)
    minute_index = np.uint64(_MINUTE_OFFSET) + minute
    indices = (knot, knot + one, minute_index, minute_index + one, np.uint64(PARAMETER_COUNT - 1))
    return indices, (1 - fraction, fraction, 1 - minute_fraction, minute_fraction, np.float64(ad_score))


@inline
def _compute_log_rate(parameters: FloatArray, exposure: float, minutes: float, ad_score: float) -> float:
    indices, factors = _compute_terms(exposure, minutes, ad_score)
    log_rate = 0.0
    for term in range(_TERM_COUNT):
        log_rate += parameters[indices[term]] * factors[term]
    return log_rate


@kernel
def evaluate_equations(parameters: FloatArray, design: Design) -> tuple[float, FloatArray, FloatArray]:
    """Return the conditional Poisson log likelihood, its gradient by bucket (the scores), and their negated Jacobian.

    The likelihood conditions on each visit's click count. Real exposure depends on earlier clicks, which would bias
    it, so it uses outcome-independent exposure and time. Each click is weighted by its rate under those over its real
    rate (g-estimation). The log likelihood is valid only if all weights are 1.
    """
    starts, bucket, clicked, ad_score, exposure, minutes, click_exposure, click_minutes = design
    likelihood, scores, click = 0.0, np.zeros((BUCKET_COUNT, PARAMETER_COUNT)), 0
    information, reweighting = np.zeros((2, PARAMETER_COUNT, PARAMETER_COUNT))
    rates, weights = np.empty(len(clicked)), np.zeros(len(clicked))
    mean, residual = np.empty(PARAMETER_COUNT), np.empty(PARAMETER_COUNT)
    for visit in range(len(bucket)):
        rows = range(np.uint64(starts[visit]), np.uint64(starts[visit + 1]))
        first_click, click_weight, total_rate = click, 0.0, 0.0
        for row in rows:
            log_rate = _compute_log_rate(parameters, exposure[row], minutes[row], ad_score[row])
            rates[row] = np.exp(np.float32(log_rate))
            total_rate += rates[row]
            if clicked[row]:
                log_real = _compute_log_rate(parameters, click_exposure[click], click_minutes[click], ad_score[row])
                weights[row] = np.exp(log_rate - log_real)
                click_weight, click, likelihood = click_weight + weights[row], click + 1, likelihood + log_rate
        likelihood -= click_weight * np.log(total_rate)

        mean[:] = 0
        for row in rows:
            indices, factors = _compute_terms(exposure[row], minutes[row], ad_score[row])
            share = rates[row] / total_rate
            for i in range(_TERM_COUNT):
                mean[indices[i]] += share * factors[i]
                for j in range(i + 1):
                    information[indices[i], indices[j]] += click_weight * share * factors[i] * factors[j]
        for i in range(PARAMETER_COUNT):
            if mean[i]:
                scores[bucket[visit], i] -= click_weight * mean[i]
                for j in range(i + 1):
                    information[i, j] -= click_weight * mean[i] * mean[j]

        click = first_click
        for row in rows:
            if not clicked[row]:
                continue
            indices, factors = _compute_terms(exposure[row], minutes[row], ad_score[row])
            real_indices, real_factors = _compute_terms(click_exposure[click], click_minutes[click], ad_score[row])
            click += 1
            for i in range(_TERM_COUNT):
                scores[bucket[visit], indices[i]] += weights[row] * factors[i]
            if weights[row] != 1:
                for j in range(PARAMETER_COUNT):
                    residual[j] = -weights[row] * mean[j]
                for i in range(_TERM_COUNT):
                    residual[indices[i]] += weights[row] * factors[i]
                for i in range(_TERM_COUNT - 1):
                    for j in range(PARAMETER_COUNT):
                        reweighting[real_indices[i], j] += residual[j] * real_factors[i]
                        reweighting[indices[i], j] -= residual[j] * factors[i]

    for i in range(PARAMETER_COUNT):
        for j in range(i):
            information[j, i] = information[i, j]
    return likelihood, scores, information + reweighting.T
