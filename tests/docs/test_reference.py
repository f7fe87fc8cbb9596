import re
from typing import get_args, get_origin

import pytest
from pydantic import BaseModel

import replay
from replay.api.gate import Verdict
from replay.experiments.sweep.schema import SweepResult
from replay.results.backtest import BacktestResult
from replay.results.inspection import Inspection
from replay.results.run import RunResult
from replay.scenario import Scenario
from tests.docs.reference import PAGE, render_reference


def read_quoted_words():
    return set(re.findall(r"\w+", " ".join(re.findall("`([^`\n]+)`", PAGE.read_text(encoding="utf-8")))))


def iter_keys(annotation):
    """Yield field names recursively, except those of `Scenario`, which has a generated table."""
    if (
        get_origin(annotation) is None
        and isinstance(annotation, type)
        and issubclass(annotation, BaseModel)
        and annotation is not Scenario
    ):
        yield from annotation.model_computed_fields
        for name, field in annotation.model_fields.items():
            yield name
            yield from iter_keys(field.annotation)
    for argument in get_args(annotation):
        yield from iter_keys(argument)


def test_tables_match_the_declarations():
    assert PAGE.read_text(encoding="utf-8") == render_reference(), "Run: python -m tests.docs.reference"


@pytest.mark.parametrize("result", [RunResult, BacktestResult, SweepResult, Inspection, Verdict])
def test_every_result_key_is_documented(result):
    assert set(iter_keys(result)) - read_quoted_words() == set()


def test_every_public_name_is_documented():
    assert set(replay.__all__) - read_quoted_words() == set()
