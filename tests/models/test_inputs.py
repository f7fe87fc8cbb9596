"""Model inputs, scoring costs, model specs and the kernel cache."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from replay import Scenario, read_log, run
from simulator.models.cost import estimate_scoring_cost
from simulator.plugins import PluginSpec
from simulator.specs import BuiltinModel, Hyperparameters, LightGbmFile, LoggedColumn, parse_model
from tests.docs.pages import ROOT


@pytest.mark.parametrize("features", [None, "site"])
def test_feedback_gains_nothing_from_identifying_anonymous_rows(features):
    rng, row_count = np.random.default_rng(0), 20_000
    anonymous, site = rng.random(row_count) < 0.4, rng.integers(0, 5, row_count)
    log = pd.DataFrame(
        {
            "timestamp": pd.Timestamp("2025-03-04") + pd.to_timedelta(np.arange(row_count) * 5, unit="s"),
            "user_id": np.where(anonymous, None, np.char.add("u", rng.integers(1, 1500, row_count).astype(str))),
            "site": site,
            "clicked": rng.random(row_count) < np.where(anonymous, 0.03, 0.15) * (1 + site / 4),
        }
    )
    scenario = Scenario(arms="online,feedback", model="lr", features=features, keep=1, publish_every="1h")
    ne = run(read_log(log), scenario).arms["ne"]
    assert ne["online"] < 0.94
    assert ne["feedback"] > 0.998 * ne["online"]


def test_scoring_cost_increases_with_model_size():
    def get_cost(model, trees=32):
        return estimate_scoring_cost(parse_model(model), Hyperparameters("adaptive", None, trees, 12, 100), 10)

    costs = [get_cost(model) for model in ("column:p", "lr", "gbdt", "gbdt-lr", "cnn-lr")]
    assert costs == sorted(set(costs))
    assert get_cost("gbdt", trees=64) > get_cost("gbdt")
    assert get_cost("mine.py:Model") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gbdt-lr", BuiltinModel.GBDT_LR),
        ("column:score:v2", LoggedColumn("score:v2")),
        ("lightgbm:C:/absent.txt", LightGbmFile("C:/absent.txt")),
        ("C:/absent.py:Model", PluginSpec("model", "C:/absent.py", "Model")),
    ],
)
def test_a_model_is_parsed_without_being_loaded_and_serializes_as_its_text(text, expected):
    scenario = Scenario(model=text)
    assert scenario.model_spec == expected
    assert scenario.model_dump()["model"] == text


def test_kernel_cache_is_invalidated_by_an_inlined_function_in_another_file(tmp_path):
    (tmp_path / "user.py").write_text(
        "from inlined import number\nfrom simulator.kernel import kernel\n@kernel\ndef f(): return number()\n"
    )
    for number in ("1", "22"):
        (tmp_path / "inlined.py").write_text(
            f"from simulator.kernel import inline\n@inline\ndef number(): return {number}"
        )
        script = f"import sys; sys.path.append(r'{tmp_path}'); import user; print(user.f())"
        assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == number
