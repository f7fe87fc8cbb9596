"""Externally trained models give the same scores in a replay as in their own library."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from replay import InputError, Scenario, read_log, run
from replay.logs.prepared import prepare

ROW_COUNT = 3000
BOOSTER_SETTINGS = {"objective": "binary", "verbosity": -1, "num_threads": 1, "min_data_per_group": 10, "cat_smooth": 1}


def make_log(seed):
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(
        {
            "timestamp": pd.Timestamp("2025-03-04") + pd.to_timedelta(np.arange(ROW_COUNT), unit="min"),
            "impression_id": np.arange(ROW_COUNT) + 1,
            "user_id": rng.integers(1, 200, ROW_COUNT),
            "Site": rng.choice(["news", "news ", "none", f"new{seed}", None], ROW_COUNT),
            "slot": rng.choice([10, 20, 30, 40, np.nan], ROW_COUNT),
            "width": rng.choice([120, 300, 728], ROW_COUNT),
            "mobile": rng.random(ROW_COUNT) < 0.5,
            "floor": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.lognormal(size=ROW_COUNT)),
        }
    )
    effects = [
        log.Site.isin(["none", "news "]),
        log.Site.isna() * -1,
        log.slot == 30,
        log.width == 300,
        log.mobile,
        log.floor > 1,
    ]
    log["pctr"] = 1 / (1 + np.exp(3.5 - 0.8 * sum(effects) + rng.normal(0, 0.1, ROW_COUNT)))
    return log.assign(clicked=(rng.random(ROW_COUNT) < log.pctr).astype(int))


TRAINING_LOG, LOG = make_log(0), make_log(1)
FEATURES = ["width", "Site", "floor", "slot", "mobile"]


def save_and_read(log, path):
    log.to_csv(path, index=False) if path.suffix == ".csv" else log.to_parquet(path)
    return read_log(path)


def replay_scores(log, tmp_path, **settings):
    """Return each arm's scores, which cover the last 80% of the rows."""
    run(log, Scenario(**settings), predictions=tmp_path / "scores.parquet")
    return {arm: rows.score.to_numpy() for arm, rows in pd.read_parquet(tmp_path / "scores.parquet").groupby("arm")}


def train_and_save_booster(dtypes, tmp_path, **dataset_options):
    booster = lightgbm.train(
        BOOSTER_SETTINGS,
        lightgbm.Dataset(TRAINING_LOG[FEATURES].astype(dtypes), TRAINING_LOG.clicked, **dataset_options),
        20,
    )
    booster.save_model(tmp_path / "model.txt")
    return booster


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
@pytest.mark.parametrize(
    ("dtypes", "dataset_options"),
    [
        ({"Site": "category"}, {}),
        ({"Site": "category", "slot": "category", "width": "category", "mobile": "category"}, {}),
        ({"Site": "category", "width": pd.CategoricalDtype([728, 120, 300], ordered=True)}, {}),
        ({"Site": "category"}, {"categorical_feature": ["width", "Site"]}),
    ],
)
def test_logged_score_and_saved_booster_match_their_external_scores(tmp_path, name, dtypes, dataset_options):
    booster = train_and_save_booster(dtypes, tmp_path, **dataset_options)
    arms = {"logged": {"model": "column:pctr"}, "saved": {"model": f"lightgbm:{tmp_path / 'model.txt'}"}}
    actual = replay_scores(
        save_and_read(LOG, tmp_path / name), tmp_path, arm=arms, negative_rate=0.1, late_clicks="rescale"
    )
    np.testing.assert_allclose(actual["logged"], LOG.pctr[ROW_COUNT // 5 :], atol=1e-7)
    np.testing.assert_allclose(
        actual["saved"], booster.predict(LOG[FEATURES].astype(dtypes))[ROW_COUNT // 5 :], atol=1e-7
    )


def test_category_named_na_scores_equally_in_every_file_format(tmp_path):
    log = LOG.assign(Site=LOG.Site.replace("none", "NA"))
    rows = log[FEATURES].astype({"Site": "category"})
    booster = lightgbm.train(BOOSTER_SETTINGS, lightgbm.Dataset(rows, log.clicked), 20)
    booster.save_model(tmp_path / "model.txt")
    settings = {"model": f"lightgbm:{tmp_path / 'model.txt'}", "arms": "static"}
    prepare(save_and_read(log, tmp_path / "log.csv"), tmp_path / "prepared.parquet")
    log.to_parquet(tmp_path / "log.parquet")
    for name in ("log.csv", "prepared.parquet", "log.parquet"):
        actual = replay_scores(read_log(tmp_path / name), tmp_path, **settings)
        np.testing.assert_allclose(actual["static"], booster.predict(rows)[ROW_COUNT // 5 :], atol=1e-7)


def test_fitted_pipeline_matches_its_external_scores(tmp_path):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["Site", "slot", "width", "mobile"]), (SimpleImputer(), ["floor"])
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(TRAINING_LOG[FEATURES], TRAINING_LOG.clicked)
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(pipeline))
    (tmp_path / "mine.py").write_text(
        f"import pandas\ndef load(): return pandas.read_pickle(r'{tmp_path}/model.pickle')"
    )
    for name, model in (("log.csv", pipeline), ("log.parquet", f"{tmp_path}/mine.py:load")):
        actual = replay_scores(
            save_and_read(LOG, tmp_path / name), tmp_path, model=model, arms="online", negative_rate=0.1
        )
        np.testing.assert_allclose(
            actual["online"], pipeline.predict_proba(LOG[FEATURES])[ROW_COUNT // 5 :, 1], atol=1e-7
        )


class EchoModel:
    """Returns the logged score, and asserts that its training rows have the log's raw values."""

    log_columns = ("impression_id", "Site", "slot", "pctr")
    log_format = "arrow"

    def predict(self, rows):
        return rows["pctr"]

    def learn(self, rows, clicked):
        expected = LOG.set_index("impression_id", drop=False).loc[rows["impression_id"].to_pylist()]
        for name in self.log_columns:
            assert rows[name].to_pylist() == [None if pd.isna(value) else value for value in expected[name]]
        assert expected.clicked[clicked].all()


def test_plugin_receives_raw_values_and_is_not_corrected_if_its_scores_never_change(tmp_path):
    settings = {"model": EchoModel(), "arms": "online,feedback", "negative_rate": 0.1, "publish_every": "1h"}
    for actual in replay_scores(save_and_read(LOG, tmp_path / "log.parquet"), tmp_path, **settings).values():
        np.testing.assert_allclose(actual, LOG.pctr[ROW_COUNT // 5 :], atol=1e-7)


def test_score_equal_to_min_score_is_shown(tmp_path):
    log = save_and_read(LOG.assign(pctr=np.where(LOG.mobile, 0.7, 0.0)), tmp_path / "log.csv")
    arms = run(log, Scenario(model="column:pctr", arms="trimmed", min_score=0.7, explore=0)).arms
    assert arms.shown["trimmed"] == LOG.mobile[ROW_COUNT // 5 :].sum()
    assert np.isfinite(arms["ne"]).all()


@pytest.mark.parametrize(
    ("pctr", "message"),
    [
        (LOG.pctr.mask(LOG.index == 61), "pctr is missing for the impression at 2025-03-04T01:01:00Z"),
        (LOG.pctr.mask(LOG.index == 61, 7.5), "pctr is 7.5 for the impression at 2025-03-04T01:01.*percentages"),
        (LOG.pctr.map("{:.1%}".format), "pctr has the type string"),
    ],
)
def test_column_without_probabilities_is_rejected(tmp_path, pctr, message):
    with pytest.raises(InputError, match=message):
        run(save_and_read(LOG.assign(pctr=pctr), tmp_path / "log.csv"), Scenario(model="column:pctr"))


@pytest.mark.parametrize(
    ("columns", "objective", "message"),
    [
        (TRAINING_LOG[["floor"]].to_numpy(), "binary", "has no feature names"),
        (TRAINING_LOG[["floor"]], "regression", "not click probabilities"),
        (pd.DataFrame({"Site": TRAINING_LOG.Site.factorize()[0]}), "binary", "is not numeric in the log, among: Site"),
        (TRAINING_LOG[["floor"]].add_prefix("no_"), "binary", "no_floor"),
    ],
)
def test_incompatible_booster_is_rejected(tmp_path, columns, objective, message):
    booster = lightgbm.train(
        BOOSTER_SETTINGS | {"objective": objective}, lightgbm.Dataset(columns, TRAINING_LOG.clicked), 2
    )
    booster.save_model(tmp_path / "model.txt")
    with pytest.raises(InputError, match=message):
        run(save_and_read(LOG, tmp_path / "log.csv"), Scenario(model=f"lightgbm:{tmp_path / 'model.txt'}"))


def test_error_names_a_missing_or_truncated_model_file(tmp_path):
    log, path = save_and_read(LOG, tmp_path / "log.csv"), tmp_path / "model.txt"
    with pytest.raises(InputError, match=r"Cannot read the model .*model.txt"):
        run(log, Scenario(model=f"lightgbm:{path}"))
    path.write_text(train_and_save_booster({"Site": "category"}, tmp_path).model_to_string()[:2000])
    with pytest.raises(InputError, match="is not a LightGBM text model"):
        run(log, Scenario(model=f"lightgbm:{path}"))
