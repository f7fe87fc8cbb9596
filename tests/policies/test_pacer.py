import numpy as np
import pytest

from policies.pacer import TIE_BITS, Pacer


def run_pacer(priority, keep, explore=0.05, tie_size=1, chunk_size=None, prime=False):
    """Return the masks of shown and near-threshold ads. Each group of `tie_size` rows shares a timestamp."""
    rng, count = np.random.default_rng(0), len(priority)
    pacer = Pacer(keep, explore)
    ranks, explored = (
        pacer.compute_ranks(priority, rng.integers(0, 2**TIE_BITS, count)),
        rng.random(count) < explore,
    )
    if prime:
        pacer.prime(rng.permutation(ranks))
    shown, near_threshold, start = np.zeros(count, bool), np.zeros(count, bool), 0
    while start < count:
        rows = slice(start, start + -(-min(pacer.remaining_count, chunk_size or count) // tie_size) * tie_size)
        shown[rows] = (ranks[rows] >= pacer.threshold) | explored[rows]
        near_threshold[rows] = pacer.record(ranks[rows], shown[rows])
        start = rows.stop
    return shown, near_threshold


def generate_priorities(kind, count=100_000):
    rng, row = np.random.default_rng(1), np.arange(count)
    return {
        "steady": rng.random(count),
        "drifting": rng.standard_normal(count) + 2 * np.sin(row / 4000),
        "jumping": rng.random(count) + (row > count / 2),
        "few values": -rng.poisson(1, count).astype(float),
        "all zero": np.zeros(count),
    }[kind]


@pytest.mark.parametrize("keep", [0.05, 0.3, 0.8, 0.99])
@pytest.mark.parametrize("kind", ["steady", "drifting", "jumping", "few values", "all zero"])
def test_show_rate_is_within_tolerance_of_keep(kind, keep):
    assert run_pacer(generate_priorities(kind), keep)[0].mean() == pytest.approx(keep, abs=0.001)


def test_mean_shown_priority_is_close_to_the_offline_optimum():
    priority = generate_priorities("steady")
    shown, near_threshold = run_pacer(priority, 0.8, explore=0)
    assert priority[shown].mean() == pytest.approx(0.6, rel=0.002)
    assert priority[near_threshold].mean() == pytest.approx(0.2, abs=0.005)


def test_small_logs_and_coarse_timestamps_are_paced_within_tolerance():
    assert run_pacer(generate_priorities("steady", 500), 0.8)[0].mean() == pytest.approx(0.8, abs=0.02)
    assert run_pacer(generate_priorities("steady"), 0.8, tie_size=5000)[0].mean() == pytest.approx(0.8, abs=0.002)
    assert run_pacer(generate_priorities("steady"), 0.5, tie_size=50_000, prime=True)[0].mean() == pytest.approx(
        0.5, abs=0.01
    )


@pytest.mark.parametrize("tie_size", [1, 700])
def test_decisions_are_independent_of_chunk_size(tie_size):
    priority = generate_priorities("drifting", 40_000)
    assert np.array_equal(
        run_pacer(priority, 0.7, tie_size=tie_size), run_pacer(priority, 0.7, tie_size=tie_size, chunk_size=7)
    )


def test_decisions_are_independent_of_later_rows():
    priority = generate_priorities("steady", 10_000)
    changed = np.concatenate([priority[:6001], priority[6001:] * 9])
    assert np.array_equal(run_pacer(priority, 0.7)[0][:6001], run_pacer(changed, 0.7)[0][:6001])


def test_keep_of_one_shows_every_ad():
    assert run_pacer(generate_priorities("steady", 1000), 1, explore=1)[0].all()


def test_tiebreak_never_reorders_distinct_priorities():
    priority = np.array([-1e300, -2, -1, -1e-9, 0, 1e-9, 0.5, 0.500001, 1e300])
    for tiebreak in ([0, 2**TIE_BITS - 1], [2**TIE_BITS - 1, 0]):
        assert (np.diff(Pacer.compute_ranks(priority, np.resize(tiebreak, 9))) > 0).all()
    assert len(set(Pacer.compute_ranks(np.array([0.0, -0.0]), np.array([5, 5])))) == 1
