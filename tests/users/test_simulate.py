import pytest

import replay
from replay import InputError, Scenario, read_log, run
from replay.experiments.generate import generate_table
from replay.experiments.simulate import simulate_world
from replay.output.run.simulation import build_simulation_answer, build_truth_table
from simulator.users.world import World

SCENARIO = Scenario(model="lr", publish_every="1h", seed=3)
SETTINGS = {"ctr": 0.15, "days": 2}


def find_static_comparison(comparisons):
    return next(
        comparison for comparison in comparisons if (comparison.arm, comparison.against) == ("feedback", "static")
    )


def test_the_estimate_is_a_replay_of_the_log_that_generate_writes():
    simulated = replay.simulate(10_000, SCENARIO, **SETTINGS).findings
    replayed = run(read_log(generate_table(10_000, 3, **SETTINGS)), SCENARIO).findings
    assert [comparison.replayed for comparison in simulated.truth.comparisons] == replayed.comparisons
    assert simulated.fatigue == replayed.fatigue
    assert simulated.arms["static"] == replayed.arms["static"]
    assert simulated.arms["feedback"].clicks != replayed.arms["feedback"].clicks


def test_uncorrected_replay_is_exact_for_non_reactive_users():
    non_reactive = World(**SETTINGS, fatigue=0, bursts=0, type_fatigue=0)
    result = simulate_world(10_000, SCENARIO.having(fatigue_correction="off"), non_reactive)
    for live, truth in zip(result.comparisons, result.truth.comparisons, strict=True):
        assert (live.ctr_lift, live.ne_change) == (truth.replayed.ctr_lift, truth.replayed.ne_change)
        assert live.fatigue is None


def test_the_fatigue_correction_recovers_the_lift_that_uncorrected_replay_misses():
    world = World(**SETTINGS, fatigue=0.9, bursts=0, ads_per_session=12)
    result = simulate_world(60_000, SCENARIO.having(keep=0.6, policy="random"), world)
    truth, live = find_static_comparison(result.truth.comparisons), find_static_comparison(result.comparisons)
    assert truth.ctr_lift > truth.replayed.fatigue.users_differ.ctr_lift.high
    assert live.ctr_lift.low < truth.ctr_lift < live.ctr_lift.high
    for name in ("ctr_lift", "clicks_change", "revenue_change"):
        assert getattr(truth.replayed, name).low < getattr(truth, name) < getattr(truth.replayed, name).high


def test_progress_rises_to_its_total_over_repeats_and_both_runs():
    calls = []
    simulate_world(2000, SCENARIO.having(repeats=2), World(**SETTINGS), lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (8000, 8000)


def test_a_world_too_large_for_memory_is_rejected():
    with pytest.raises(InputError, match="at most 10,000,000"):
        simulate_world(10_000_001)


@pytest.mark.parametrize(("correction", "prefix"), [("on", "Replay got the truth"), ("off", "Replay missed the truth")])
def test_the_answer_and_the_table_report_whether_replay_matches_the_truth(correction, prefix):
    scenario = SCENARIO.having(arms="static,trimmed", keep=0.5, fatigue_correction=correction)
    result = simulate_world(40_000, scenario, World(**SETTINGS, fatigue=0.9, bursts=0, ads_per_session=12))
    assert build_simulation_answer(result).sentence.startswith(prefix)
    table = build_truth_table(result)
    assert [row[3].startswith("MISS") for row in table.rows] == [correction == "off"] * 3
    assert all(row[-1].startswith("MISS") for row in table.rows)
