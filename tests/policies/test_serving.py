"""Tests the input that a policy receives, and the threshold that its pacer reports."""

from copy import replace
from types import SimpleNamespace

import numpy as np
import pytest

from simulator.errors import InputError
from simulator.events import Schema
from simulator.policy_specs import parse_policy
from simulator.serving import server as serving
from simulator.serving.server import FeatureState, Server
from simulator.specs import DeliverySpec
from tests.policies.test_rules import GAP_US, generate_log, split_log

SCHEMA_WITH_VALUE = Schema((), ("score",), has_dwell=True, has_value=True)


def run_paced(policy, log, schema=SCHEMA_WITH_VALUE, predict=lambda values: values[:, 0], feedback=None):
    """Serve `log` with keep=0.5. Return the decisions, the scores, the median threshold and the predict call count."""
    state = FeatureState(SimpleNamespace(session_gap_us=GAP_US, feedback=feedback), schema, None)
    server, results, calls = Server(state, DeliverySpec(parse_policy(policy), keep=0.5), 0), [], []

    def predict_and_count(features, rows):
        calls.append(len(rows))
        return predict(features.values[rows].astype(float))

    server.start(SimpleNamespace(predict=predict_and_count))
    for batch in split_log(log, 1000):
        results.append(server.load_batch(batch, state.create_frame(batch)))
        server.serve_through(batch.time_us[-1])
    shown, score = (np.concatenate([getattr(result, name) for result in results]) for name in ("shown", "score"))
    return SimpleNamespace(shown=shown, score=score, threshold=server.finish(), calls=len(calls))


def generate_scored_log(row_count=8000, **settings):
    log, rng = generate_log(0, row_count=row_count, seconds=4 * row_count, **settings), np.random.default_rng(1)
    return replace(log, numeric=rng.random((row_count, 1), np.float32), dwell_us=rng.integers(-1, 10**7, row_count))


def write_plugin(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"import numpy as np\nfrom policies.counts import *\nclass Mine:\n    {body}\n")
    return f"{tmp_path / 'mine.py'}:Mine"


def test_revenue_priority_shows_ads_with_highest_expected_revenue():
    log = generate_scored_log()
    result, expected = run_paced("revenue", log), log.numeric[:, 0] * log.value
    assert result.threshold == pytest.approx(np.median(expected), rel=0.06)
    assert np.mean(result.shown == (expected >= result.threshold)) > 0.95


def test_reported_threshold_is_from_the_second_half():
    log = generate_scored_log()
    log.numeric[:3000] += 5
    assert run_paced("threshold", log).threshold == pytest.approx(0.5, abs=0.03)


def test_threshold_of_integer_priorities_is_an_integer():
    assert run_paced("frequency-cap", generate_scored_log(user_count=1)).threshold in (0, -1, -2, -3)


@pytest.mark.parametrize("schema", [Schema((), ("score",)), Schema((), ("score",), False, True, False)])
def test_value_is_one_unless_known_before_the_click(tmp_path, schema):
    log = generate_scored_log(2000)
    log = replace(log, value=log.value * log.clicked)
    assert run_paced("revenue", log, schema).shown.tolist() == run_paced("threshold", log, schema).shown.tolist()
    with pytest.raises(InputError, match="same priority"):
        run_paced(write_plugin(tmp_path, "def priority(self, wave): return wave.value"), log, schema)


@pytest.mark.parametrize(
    "expression", ["~(wave.ignored_in_a_row >= 3)", "np.where(wave.ignored_in_a_row >= 3, -1.0, 5)"]
)
def test_priority_with_two_distinct_values_is_rejected(tmp_path, expression):
    with pytest.raises(InputError, match=r"so it is a rule.*show\(wave\)"):
        run_paced(
            write_plugin(tmp_path, f"def priority(self, wave): return {expression}"),
            generate_scored_log(2000, user_count=1),
        )


def test_a_paced_policy_reads_columns_and_counts(tmp_path):
    log = generate_scored_log(3000)
    body = """columns, counts = ["campaign"], {"seen": Shown("1d", by="campaign")}
    def priority(self, wave): return wave.score / (1 + wave.seen) ** 0.1 - (wave["campaign"] == "a")"""
    shown, is_a = run_paced(write_plugin(tmp_path, body), log).shown, np.array(log.raw["campaign"].to_pylist()) == "a"
    assert shown[is_a].mean() < 0.03
    assert shown[log.user == 0].mean() > shown[log.user != 0].mean() + 0.05


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "must have one of the methods"),
        ("show = priority = print", "not both"),
        ("def show(self, wave): return wave.score", "must return booleans"),
        ("def show(self, wave): return True", r"shape \(\)"),
        ("def show(self, wave): return wave.sesion_shown < 3", "Did you mean session_shown"),
        ("def show(self, wave): return wave['campaign'] == 'a'", r"columns = \['campaign'\]"),
        ("show, columns = print, 'campaign'", "a list of names"),
        ("show, counts = print, [Shown('1d')]", "must name its counts"),
        ("show, counts = print, {'score': Shown('1d')}", "Rename it"),
        ("show, counts = print, {'seen': Shown('day')}", "not a duration"),
    ],
)
def test_contract_violation_error_names_the_cause(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        run_paced(write_plugin(tmp_path, body), generate_scored_log(100))


@pytest.mark.parametrize("user_count", [1, 3])
def test_speculation_reduces_predict_calls_and_preserves_results(monkeypatch, user_count):
    log = generate_scored_log(4000, user_count=user_count)

    def predict(values):
        return values[:, 0] + np.tanh(np.nan_to_num(values[:, 1:])).sum(axis=1) / 50

    speculative = run_paced("threshold", log, predict=predict, feedback="all")
    monkeypatch.setattr(serving, "_MAX_NARROW_ROWS", 0)
    sequential = run_paced("threshold", log, predict=predict, feedback="all")
    assert speculative.score.tolist() == sequential.score.tolist()
    assert speculative.shown.tolist() == sequential.shown.tolist()
    assert speculative.calls < 0.7 * sequential.calls
