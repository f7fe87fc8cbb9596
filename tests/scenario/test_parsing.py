from fractions import Fraction

import pytest

from simulator.errors import InputError
from simulator.parsing import parse_count, parse_fields, parse_pairs, parse_parameters, parse_percent


def test_a_value_keeps_its_whitespace_and_equals_signs():
    assert parse_pairs([" site = a=b", "user_id="], str) == [("site", " a=b"), ("user_id", "")]


@pytest.mark.parametrize("items", [["site"], ["site=a", " site=b"]])
def test_a_missing_separator_or_duplicate_key_is_rejected(items):
    with pytest.raises(InputError, match=f"invalid: {items[-1]}"):
        parse_pairs(items, lambda item: f"invalid: {item}")


def test_a_repeatable_key_keeps_every_value():
    assert parse_pairs(["fault=a", "fault=b"], str, repeatable=["fault"]) == [("fault", "a"), ("fault", "b")]


def test_parameters_are_stripped_and_may_contain_colons():
    assert parse_parameters(" crash : start = 2026-03-01T14:00 , ", "") == ("crash", {"start": "2026-03-01T14:00"})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"adz": "1"}, "cap has no key 'adz'. Did you mean ads?"),
        ({"ads": "-1"}, "cap has ads=-1. Expected an integer"),
        ({"by": "site"}, "cap needs ads=, as in cap:ads=5"),
    ],
)
def test_a_field_error_names_the_key(parameters, message):
    with pytest.raises(InputError, match=message):
        parse_fields("cap", parameters, {"ads": parse_count, "by": str}, ["ads"], "cap:ads=5")


@pytest.mark.parametrize(("text", "expected"), [("7%", 7), (" .1 % ", Fraction(1, 10)), ("1e-2%", Fraction(1, 100))])
def test_a_percentage_is_parsed_exactly(text, expected):
    assert parse_percent(text) == expected


@pytest.mark.parametrize("value", ["7", 7, "%", "-1%", "nan%", "1/2%", "1%%", None])
def test_other_values_are_not_percentages(value):
    assert parse_percent(value) is None
