import numpy as np
import pytest

from simulator.durations import DAY, SECOND
from simulator.users.reactions import ClickModel, Offers
from simulator.users.world import World

CLICK, IGNORE = 0.0, 1.0


def compute_odds_ratios(seconds, click_draw, shown=None, ad_type=None, advertiser=None, dwell=5, **settings):
    """Return one user's click odds at each ad, relative to those without fatigue. The click delay is 2 s."""
    row_count = len(seconds)
    offers = Offers(
        time_us=DAY + np.array(seconds) * SECOND,
        session_start_us=np.full(row_count, DAY),
        advertiser=np.array(advertiser or [0] * row_count),
        user=np.zeros(row_count, np.int64),
        ad_type=np.array(ad_type or [0] * row_count),
        odds=np.full(row_count, 0.1),
        ctr_factor=np.ones(row_count),
        click_draw=np.array(click_draw),
        delay_us=np.full(row_count, 2 * SECOND),
        dwell_us=np.full(row_count, dwell * SECOND),
    )
    world = World(**{"fatigue": 0, "bursts": 0, "type_fatigue": 0} | settings)
    probability = ClickModel(world, 1).simulate_rows(
        offers, np.arange(row_count), np.array(shown or [True] * row_count)
    )
    return probability / (1 - probability) / 0.1


def test_gradual_fatigue_reaches_half_after_patience_ads():
    ratios = compute_odds_ratios(range(30), [IGNORE] * 30, fatigue=0.6, patience=4)
    assert ratios[[0, 4, 29]] == pytest.approx([1, 0.7, 0.4], abs=0.01)


def test_sudden_fatigue_is_a_step_function():
    assert compute_odds_ratios(range(5), [IGNORE] * 5, fatigue=0.6, patience=3, fatigue_form="sudden") == pytest.approx(
        [1, 1, 1, 0.4, 0.4]
    )


def test_fatigue_halves_in_each_recovery_period():
    assert compute_odds_ratios([0, 1, 3601], [IGNORE] * 3, fatigue=1, patience=1, recovery="1h")[2] == pytest.approx(
        0.5, abs=0.001
    )


def test_a_withheld_ad_has_no_effect():
    ratios = compute_odds_ratios(
        [0, 10, 20], [IGNORE, CLICK, IGNORE], shown=[False] * 3, fatigue=1, bursts=3, type_fatigue=1
    )
    assert ratios == pytest.approx([1, 1, 1])


def test_a_click_starts_a_decaying_burst_unless_the_dwell_was_long():
    times, click_draw = [0, 1, 62, 3600], [CLICK, IGNORE, IGNORE, IGNORE]
    assert compute_odds_ratios(times, click_draw, bursts=3) == pytest.approx([1, 1, 1 + 3 / np.e, 1])
    assert compute_odds_ratios(times, click_draw, bursts=3, dwell=31) == pytest.approx([1, 1, 1, 1])


def test_a_click_reduces_the_odds_only_for_its_ad_type():
    ratios = compute_odds_ratios([0, 1, 2], [CLICK, IGNORE, IGNORE], ad_type=[2, 2, 3], type_fatigue=0.4)
    assert ratios == pytest.approx([1, 0.6, 1], abs=0.001)


def test_campaign_fatigue_is_separate_for_each_advertiser():
    ratios = compute_odds_ratios(
        range(4), [IGNORE] * 4, advertiser=[7, 7, 8, 7], fatigue=1, patience=1, fatigue_form="campaign"
    )
    assert ratios == pytest.approx([1, 0.5, 1, 0.25], abs=0.001)


def test_attention_fades_with_time_whether_or_not_ads_are_shown():
    ratios = compute_odds_ratios([0, 180, 3600], [IGNORE] * 3, shown=[False] * 3, attention_fade=0.6)
    assert ratios == pytest.approx([1, 0.7, 0.4], abs=0.001)
