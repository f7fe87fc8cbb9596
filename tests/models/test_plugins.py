import pytest

from simulator.errors import InputError
from simulator.models.extractors import cnn
from tests.engine.harness import make_stationary_log, make_tied_log, simulate_arms

PLUGIN_SOURCE = """
import numpy as np

class Constant:
    def predict(self, rows): return np.full(len(rows.ids), 0.5)
    def learn(self, rows, clicked): pass

class Raises(Constant):
    def learn(self, rows, clicked): 1 / 0

class TwoColumns(Constant):
    def predict(self, rows): return np.full((len(rows.ids), 2), 0.5)

class Logits(Constant):
    def predict(self, rows): return np.full(len(rows.ids), -3.0)

class MutatesInput(Constant):
    def learn(self, rows, clicked):
        assert rows.values.shape[1] == len(rows.quantities)
        rows.ids[:], rows.values[:], clicked[:] = 0, 0, False
"""


@pytest.fixture
def plugin_path(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("Raises", r"raised ZeroDivisionError.*mine.py:9"),
        ("TwoColumns", "one probability for each row"),
        ("Logits", "-3.0, which is not a probability"),
        ("np", "no function or class"),
    ],
)
def test_error_names_the_faulty_plugin(plugin_path, factory, message):
    with pytest.raises(InputError, match=f"mine.py:{factory}.*{message}"):
        simulate_arms(make_tied_log(0), model=f"{plugin_path}:{factory}")


def test_error_lists_the_methods_that_a_model_requires():
    with pytest.raises(InputError, match="river classifier, or have the methods predict"):
        simulate_arms(make_tied_log(0), model="collections:Counter")


def test_plugin_cannot_modify_the_log(plugin_path):
    log = make_tied_log(0)
    before = log.numeric.tobytes(), log.clicked.tobytes()
    simulate_arms(log, model=f"{plugin_path}:MutatesInput", window="5s")
    assert (log.numeric.tobytes(), log.clicked.tobytes()) == before


@pytest.mark.parametrize("name", ["river.linear_model:LogisticRegression", "river.tree:HoeffdingTreeClassifier"])
def test_river_adapter_scales_feedback_features_so_a_classifier_is_calibrated(name):
    traces = simulate_arms(
        make_stationary_log(0, 3000, 48, 0.3), model=name, arms="feedback", keep=1, window="1h", guard="off"
    )
    assert traces["feedback"].compute_calibration() == pytest.approx(1, abs=0.15)


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(cnn, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install ".\[cnn\]"'):
        simulate_arms(make_tied_log(0), model="cnn-lr")
