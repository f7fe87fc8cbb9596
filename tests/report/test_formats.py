import pytest

from replay.formats import format_change, format_estimate, format_share, join_names
from replay.metrics.schema import Estimate


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, "-"), (0, "0%"), (1, "100%"), (0.8, "80.0%"), (0.000761, "0.0761%"), (0.99996, ">99.9%")],
)
def test_a_share_has_three_digits_and_only_exactly_one_is_100_percent(value, expected):
    assert format_share(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"), [(0, "0%"), (0.1214, "+12.1%"), (-0.0035, "-0.35%"), (0.00003, "+0.003%"), (2.5, "+250%")]
)
def test_a_change_has_a_sign_and_is_zero_only_if_nothing_changed(value, expected):
    assert format_change(value) == expected


def test_an_interval_bound_near_zero_keeps_its_sign():
    assert format_estimate(Estimate(value=0.02, low=-0.0002, high=0.04)) == "+2.0% [-0.02, +4.0]"
    assert format_estimate(Estimate(value=0.02, low=None, high=None)) == "+2.0%"


def test_join_names_counts_the_names_beyond_max_count():
    assert join_names(["a"]) == "a"
    assert join_names(list("abcde"), max_count=2) == "a, b and 3 more"
