"""The conformance suite that every model and optimizer must pass."""

import pickle
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from river import dummy, ensemble, forest, linear_model, preprocessing, tree
from sklearn.metrics import roc_auc_score

from replay.scenario import OPTIMIZERS
from simulator.durations import HOUR, SECOND
from simulator.events import Impressions
from simulator.models.contract import FeatureLayout, Sample, TrainingSet
from simulator.models.inputs import create_model
from tests.docs.pages import ROOT, read_blocks
from tests.engine.harness import (
    START_US,
    make_impressions,
    make_plan,
    make_stationary_log,
    make_tied_log,
    simulate_arms,
)

EXAMPLE_PLUGINS = Path(__file__).parents[2] / "examples" / "own_model.py"
NEEDS_TORCH = pytest.mark.skipif(not find_spec("torch"), reason="needs the cnn extra")
CNN = pytest.param({"model": "cnn-lr"}, id="cnn-lr", marks=NEEDS_TORCH)
RIVER = pytest.param({"model": f"{EXAMPLE_PLUGINS}:river_lr"}, id="river")
RIVER_TREE = pytest.param({"model": "river.tree:HoeffdingTreeClassifier"}, id="river tree")
BATCH = pytest.param({"model": f"{EXAMPLE_PLUGINS}:ClickRates"}, id="batch")
TREE_MODELS = [*(pytest.param({"model": model}, id=model) for model in ("gbdt", "gbdt-lr")), CNN]
BUILTIN_MODELS = [
    *TREE_MODELS,
    *(pytest.param({"model": model}, id=model) for model in ("lr", "pca-lr")),
    *(pytest.param({"model": "lr", "optimizer": name}, id=name) for name in ("per-coordinate", "ftrl", "bopr")),
]
ALL_MODELS = [
    *BUILTIN_MODELS,
    *(pytest.param({"model": "gbdt-lr", "optimizer": name}, id=f"gbdt-lr {name}") for name in OPTIMIZERS[1:]),
    RIVER,
    RIVER_TREE,
    BATCH,
]
LAYOUT = FeatureLayout(("site", "ad"), ("quantity",))


def make_sample(seed, row_count, get_ctr):
    rng = np.random.default_rng(seed)
    ids = np.column_stack([rng.integers(1, 5, row_count), rng.integers(5, 9, row_count)]).astype(np.int32)
    values = np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)).astype(np.float32)[:, None]
    return Sample(ids, values, rng.random(row_count) < get_ctr(*ids.T, values[:, 0]), np.ones((row_count, 2)))


def get_ctr_by_ad(site, ad, quantity):
    return np.where(ad > 6, 0.4, 0.05)


def create_untrained(settings):
    return create_model(make_plan(make_tied_log(0), **settings).specs[0].warmup, LAYOUT)


def train_model(settings, rows):
    model = create_untrained(settings)
    return model.retrain(TrainingSet(rows, len(rows) * 9 // 10, 0, False), model)


def predict_scores(model, rows, indices=None):
    return model.predict(rows, np.arange(len(rows)) if indices is None else indices)


def compute_auc(model, get_ctr):
    test_rows = make_sample(1, 3000, get_ctr)
    return roc_auc_score(test_rows.labels, predict_scores(model, test_rows))


COMPOSITE_FACTORIES = {
    "forest": lambda: forest.ARFClassifier(3, seed=0),
    "bagging": lambda: ensemble.BaggingClassifier(tree.HoeffdingTreeClassifier(), 2, seed=0),
    "scaled lr": lambda: preprocessing.StandardScaler() | linear_model.LogisticRegression(),
}


@pytest.mark.parametrize(
    "settings",
    [*ALL_MODELS, *(pytest.param({"model": COMPOSITE_FACTORIES[name]}, id=name) for name in COMPOSITE_FACTORIES)],
)
def test_model_learns_from_a_category(settings):
    model = train_model(settings, make_sample(0, 6000, get_ctr_by_ad))
    assert compute_auc(model, get_ctr_by_ad) > 0.72  # the true probabilities reach 0.75


def test_auc_threshold_rejects_a_model_that_learns_only_the_mean():
    with pytest.raises(AssertionError):
        test_model_learns_from_a_category({"model": lambda: dummy.PriorClassifier()})


@pytest.mark.parametrize("factory", ["tree", "SiteRates"])
def test_documented_example_models_learn(tmp_path, factory):
    (source,) = (text for _, text in read_blocks(ROOT / "docs" / "models.md", "python") if text.startswith("# mine.py"))
    (tmp_path / "mine.py").write_text(source)

    def get_ctr(site, ad, quantity):
        return np.where(site > 2, 0.4, 0.05)

    assert (
        compute_auc(train_model({"model": f"{tmp_path}/mine.py:{factory}"}, make_sample(0, 3000, get_ctr)), get_ctr)
        > 0.72
    )


@pytest.mark.parametrize("settings", [*BUILTIN_MODELS, RIVER, RIVER_TREE])
def test_missing_value_is_a_separate_category_in_each_column(settings):
    """Most ids are rare, and a missing site has the opposite effect of a missing ad."""
    rng = np.random.default_rng(0)
    group = rng.integers(0, 3, 6000)
    ids = (rng.integers(1, 10**4, (6000, 2)) + np.array([0, 10**4])) * (group[:, None] != [1, 2])
    labels = rng.random(6000) < np.array([0.2, 0.02, 0.6])[group]
    rows = Sample(ids.astype(np.int32), np.zeros((6000, 1), np.float32), labels, np.ones((6000, 2)))
    predictions = predict_scores(train_model(settings, rows[:5000]), rows[5000:])
    assert [predictions[group[5000:] == k].mean() for k in range(3)] == pytest.approx([0.2, 0.02, 0.6], abs=0.09)


@pytest.mark.parametrize("settings", BUILTIN_MODELS)
def test_learning_rate_changes_the_scores(settings):
    rows = make_sample(0, 1500, get_ctr_by_ad)
    slow, fast = (train_model(settings | {"learning_rate": rate, "trees": 4}, rows) for rate in (0.02, 1.5))
    assert not np.allclose(predict_scores(slow, rows), predict_scores(fast, rows), rtol=1e-3)


@pytest.mark.parametrize("settings", [*BUILTIN_MODELS, RIVER, RIVER_TREE])
def test_model_learns_from_a_numeric_feature(settings):
    def get_ctr(site, ad, quantity):
        return np.where(quantity > 0, 0.4, 0.05)

    assert compute_auc(train_model(settings, make_sample(0, 8000, get_ctr)), get_ctr) > 0.7


@pytest.mark.parametrize("settings", TREE_MODELS)
def test_trees_learn_an_interaction_that_an_lr_cannot(settings):
    def get_ctr(site, ad, quantity):
        return np.where((site > 2) == (ad > 6), 0.4, 0.05)

    rows = make_sample(0, 12_000, get_ctr)
    assert compute_auc(train_model({"model": "lr"}, rows), get_ctr) < 0.55
    assert compute_auc(train_model(settings, rows), get_ctr) > 0.72


@pytest.mark.parametrize("settings", ALL_MODELS)
def test_scores_are_row_wise_and_a_copy_learns_independently(settings):
    model, rows = train_model(settings, make_sample(0, 2000, get_ctr_by_ad)), make_sample(1, 200, lambda *_: 0.9)
    rows.ids[:20] = [0, 10**6]  # a missing id and an unseen id
    before, shuffled = predict_scores(model, rows), np.random.default_rng(0).permutation(200)
    assert np.array_equal(predict_scores(model, rows, shuffled), before[shuffled])
    assert [predict_scores(model, rows, np.array([row]))[0] for row in range(200)] == before.tolist()

    clone = pickle.loads(pickle.dumps(model)).copy()
    assert np.array_equal(predict_scores(clone, rows), before)
    model.copy().learn(rows.examples)
    model.retrain(TrainingSet(rows, 100, 0, False), model)
    assert np.array_equal(predict_scores(model, rows), before)
    clone.learn(rows.examples)
    assert (predict_scores(clone, rows).mean() > before.mean()) == (settings["model"] != "gbdt")


@pytest.mark.parametrize("settings", ALL_MODELS)
@pytest.mark.parametrize(("row_count", "ctr"), [(1, 0), (500, 0), (500, 1), (500, 0.3)])
def test_constant_features_and_labels_give_finite_scores(settings, row_count, ctr):
    constant = make_sample(0, row_count, lambda *_: ctr)
    constant.ids[:], constant.values[:] = 1, 7
    for model in (create_untrained(settings), train_model(settings, constant)):
        model.learn(constant.examples)
        assert 0 < predict_scores(model, constant).min() <= predict_scores(model, constant).max() < 1
        assert all(np.isfinite(values).all() for values in model.compute_importance(constant).values())


@pytest.mark.parametrize("settings", BUILTIN_MODELS)
def test_predictive_column_has_the_highest_importance(settings):
    rows = make_sample(0, 6000, get_ctr_by_ad)
    importance = train_model(settings, rows).compute_importance(rows)
    assert next(iter(importance.values())).argmax() == 1
    assert [len(values) for values in importance.values()] == [3] * len(importance)


@cache
def make_high_ctr_log():
    return make_stationary_log(4, 100_000, 48, 0.3)


@pytest.mark.parametrize("settings", [*BUILTIN_MODELS, BATCH])
@pytest.mark.parametrize(
    "sampling", [{"negative_rate": 0.1}, {"sample_rate": 0.3, "train_rows": 5000, "late_clicks": "resend"}]
)
def test_model_stays_calibrated_under_downsampling(settings, sampling):
    cadence = {"window": "25s" if "late_clicks" in sampling else "1h", "publish_every": "30m", "guard": "off"}
    arms = simulate_arms(
        make_high_ctr_log(), arms="static,online", keep=1, warmup="16h", **cadence, **settings, **sampling
    )
    assert arms["static"].compute_calibration() == pytest.approx(1, abs=0.03)
    assert arms["online"].compute_calibration() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("settings", [*BUILTIN_MODELS, RIVER, RIVER_TREE, BATCH])
def test_scores_are_deterministic_and_independent_of_future_rows(settings):
    log, other = (make_tied_log(seed, rows=1500, seconds=3600, users=20) for seed in (0, 1))
    now_us = START_US + 2400 * SECOND
    changed = Impressions.concat([log[log.time_us <= now_us], other[other.time_us > now_us]])
    scenario = settings | {"arms": "feedback", "warmup": "10m", "retrain_every": "15m", "window": "30s", "trees": 4}
    trace, repeated, modified = (
        simulate_arms(impressions, chunk_rows, **scenario)["feedback"]
        for impressions, chunk_rows in ((log, None), (log, 97), (changed, None))
    )
    prefix_count = np.count_nonzero(trace.time_us <= now_us)
    assert np.array_equal(trace.score, repeated.score)
    assert np.array_equal(trace.score[:prefix_count], modified.score[:prefix_count])
    assert trace.score[-1] != modified.score[-1]


@NEEDS_TORCH
def test_cnn_is_seeded_and_restores_the_thread_count():
    import torch

    def get_ctr(site, ad, quantity):
        return np.where((site > 2) == (ad > 6), 0.4, 0.05)

    rows, before = make_sample(0, 3000, get_ctr), torch.get_num_threads()
    torch.set_num_threads(3)
    first, repeated, other = (
        predict_scores(train_model({"model": "cnn-lr", "seed": seed}, rows), rows) for seed in (0, 0, 1)
    )
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 3
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_default_model_is_stable_with_rare_clicks_and_many_users():
    rng = np.random.default_rng(0)
    row_count = 300_000
    clicked = rng.random(row_count) < 0.0005
    time_us = np.sort(rng.integers(0, 20 * 24 * HOUR, row_count))
    log = make_impressions(time_us, np.where(clicked, SECOND, -1), rng.integers(1, 30_000, row_count))
    trace = simulate_arms(log, model="gbdt-lr", arms="online", keep=1, warmup="1d", publish_every="1h", guard="off")[
        "online"
    ]
    assert trace.score.max() < 0.01
    assert all(0.3 < day.mean() / 0.0005 < 3 for day in np.array_split(trace.score, 19))
