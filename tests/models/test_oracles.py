"""Compares the optimizers with river and the published formulas, and the leaf lookup with LightGBM."""

from collections import defaultdict
from math import exp, sqrt
from statistics import NormalDist

import numpy as np
import pytest
from river import linear_model, optim

from simulator.models.contract import FeatureLayout, Sample, sigmoid
from simulator.models.extractors.contract import FittingRows
from simulator.models.extractors.forest import Forest, train_booster
from simulator.models.optimizers import get_optimizer
from simulator.models.optimizers.gradient import FTRL_L1
from simulator.specs import Hyperparameters


def make_sample(row_count, numeric_count=0):
    rng = np.random.default_rng(0)
    ids = np.column_stack([rng.integers(0, 6, row_count), rng.zipf(1.3, row_count).clip(max=200) + 5]).astype(np.int32)
    values = rng.normal(size=(row_count, numeric_count)).astype(np.float32)
    values[rng.random(values.shape) < 0.2] = np.nan
    ctr = 0.1 + 0.1 * (ids.sum(axis=1) % 3) + 0.2 * (values > 0).any(axis=1)
    return Sample(ids, values, rng.random(row_count) < ctr, np.ones((row_count, 2)))


ROWS = make_sample(1500)
EXAMPLES = [({"bias", *ids}, label) for ids, label in zip(ROWS.ids.tolist(), ROWS.labels, strict=True)]


def compute_progressive_scores(name, rate):
    """Return each row's score from just before it is learned."""
    layer = get_optimizer(name)(rate, FeatureLayout(("a", "b"), ()))
    return sigmoid(layer.learn(ROWS.examples, np.zeros(len(ROWS))))


class PerCoordinate(optim.AdaGrad):
    def _step_with_dict(self, w, g):
        for i, gi in g.items():
            self.g2[i] += gi**2
            w[i] -= self.learning_rate / (1 + sqrt(self.g2[i])) * gi
        return w


@pytest.mark.parametrize(
    ("optimizer", "river_optimizer"),
    [
        ("constant", optim.SGD(0.1)),
        ("global", optim.SGD(optim.schedulers.InverseScaling(0.1, 0.5))),
        ("per-coordinate", PerCoordinate(0.1)),
    ],
)
def test_lr_matches_river(optimizer, river_optimizer):
    model, expected = linear_model.LogisticRegression(river_optimizer, intercept_lr=0), []
    for features, label in EXAMPLES:
        expected.append(model.predict_proba_one(dict.fromkeys(features, 1.0))[True])
        model.learn_one(dict.fromkeys(features, 1.0), bool(label))
    np.testing.assert_allclose(compute_progressive_scores(optimizer, 0.1), expected, rtol=1e-5)


@pytest.mark.parametrize(("optimizer", "power"), [("per-weight", 1), ("per-weight-sqrt", 0.5)])
def test_per_weight_rates_follow_each_features_count(optimizer, power):
    weights, counts, expected = defaultdict(float), defaultdict(int), []
    for features, label in EXAMPLES:
        expected.append(1 / (1 + exp(-sum(weights[f] for f in features))))
        for f in features:
            counts[f] += 1
            weights[f] -= max(0.01 / counts[f] ** power, 1e-5) * (expected[-1] - label)
    np.testing.assert_allclose(compute_progressive_scores(optimizer, None), expected, rtol=1e-9)


def test_ftrl_matches_the_published_algorithm():
    z, n, expected = defaultdict(float), defaultdict(float), []
    for features, label in EXAMPLES:
        w = {f: -np.sign(z[f]) * max(abs(z[f]) - FTRL_L1, 0) * 0.1 / (1 + sqrt(n[f])) for f in features}
        expected.append(1 / (1 + exp(-sum(w.values()))))
        gradient = expected[-1] - label
        for f in features:
            z[f] += gradient - (sqrt(n[f] + gradient**2) - sqrt(n[f])) / 0.1 * w[f]
            n[f] += gradient**2
    np.testing.assert_allclose(compute_progressive_scores("ftrl", None), expected, rtol=1e-9)


def test_bopr_matches_the_published_algorithm():
    means, variances, expected, normal = defaultdict(float), defaultdict(lambda: 0.2), [], NormalDist()
    for features, label in EXAMPLES:
        total, y = 1 + sum(variances[f] for f in features), 1 if label else -1
        t = sum(means[f] for f in features) / sqrt(total)
        expected.append(normal.cdf(t))
        v = normal.pdf(y * t) / normal.cdf(y * t)
        for f in features:
            means[f] += y * variances[f] / sqrt(total) * v
            variances[f] *= 1 - variances[f] / total * v * (v + y * t)
    np.testing.assert_allclose(compute_progressive_scores("bopr", 0.2), expected, rtol=1e-8)


@pytest.mark.parametrize(("trees", "leaves"), [(1, 2), (40, 12), (20, 31), (10, 64), (2000, 4)])
def test_leaves_and_scores_match_lightgbm(trees, leaves):
    sample = make_sample(3000, numeric_count=2)
    rows = FittingRows(**vars(sample), logits=np.full(len(sample), -1.0))
    parameters = Hyperparameters("adaptive", None, trees, leaves, 100)
    forest = Forest(parameters, FeatureLayout(("a", "b"), ("c", "d")), rows)
    head = forest.fit_head(parameters, rows)
    arguments = (rows, np.arange(len(rows)), rows.logits)
    bins = forest.binner.transform(*arguments)
    booster = train_booster(bins, 2, rows, parameters)

    leaf_ids = forest.extract(*arguments).ids

    assert leaf_ids.shape[1] == trees
    expected_leaves = booster.predict(bins.astype(np.float32), pred_leaf=True).reshape(len(rows), trees)
    assert np.array_equal(leaf_ids - 1 - leaves * np.arange(trees), expected_leaves)
    assert expected_leaves.max() > leaves // 2 - 1
    expected_scores = sigmoid(booster.predict(bins.astype(np.float32), raw_score=True) + rows.logits)
    np.testing.assert_allclose(forest.predict(head, *arguments), expected_scores, rtol=1e-4)


def test_column_selection_keeps_the_predictive_columns():
    rng = np.random.default_rng(0)
    ids = (rng.integers(1, 5, (6000, 60)) + 4 * np.arange(60)).astype(np.int32)
    values = rng.normal(size=(6000, 10)).astype(np.float32)
    ctr = np.where((ids[:, 57] % 2 == 0) & (values[:, 8] > 0), 0.8, 0.1)
    rows = FittingRows(ids, values, rng.random(6000) < ctr, np.ones((6000, 2)), rng.normal(-1, 0.01, 6000))
    layout = FeatureLayout(tuple(map(str, range(60))), tuple("abcdefghij"))
    parameters = Hyperparameters("adaptive", None, 16, 4, 100)

    forest = Forest(parameters, layout, rows)
    head = forest.fit_head(parameters, rows)

    assert sorted(forest.compute_importance(head, rows)["gain"].argsort()[-2:]) == [57, 68]
    assert np.abs(forest.predict(head, rows, np.arange(6000), rows.logits.copy()) - ctr).mean() < 0.04
