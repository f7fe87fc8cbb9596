import ast
from pathlib import Path
from string import Formatter

import pytest

import replay
from replay.notes import TEMPLATES, format_note
from tests.report.results import run_replay


def iter_note_calls(statement):
    """Yield the possible codes and the keywords of each call of `format_note`, or of a partial of it, in `statement`.

    If the code is a variable, it may be any code in `statement` that is not the literal argument of another call.
    """
    nodes = list(ast.walk(statement))
    bound_keywords = {"format_note": []}
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("partial(format_note"):
            bound_keywords[node.targets[0].id] = node.value.keywords
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", None) in bound_keywords]
    arguments = [call.args[0] for call in calls]
    constants = {node.value for node in nodes if isinstance(node, ast.Constant) and node not in arguments}
    for call in calls:
        codes = {call.args[0].value} if isinstance(call.args[0], ast.Constant) else constants & TEMPLATES.keys()
        assert codes, ast.unparse(call)
        yield codes, {keyword.arg for keyword in call.keywords + bound_keywords[call.func.id]}


@pytest.fixture(scope="module")
def calls():
    trees = [ast.parse(path.read_text()) for path in Path(replay.__file__).parent.rglob("*.py")]
    return [call for tree in trees for statement in tree.body for call in iter_note_calls(statement)]


def test_every_call_has_a_template_and_every_template_a_call(calls):
    assert {code for codes, _ in calls for code in codes} == set(TEMPLATES)


def test_every_call_passes_exactly_the_fields_of_its_templates(calls):
    for codes, keywords in calls:
        fields = {field for code in codes for _, field, _, _ in Formatter().parse(TEMPLATES[code]) if field}
        assert keywords == fields, codes


def test_a_comparison_has_each_of_its_notes_once():
    comparisons = [comparison for comparison in run_replay().comparisons if comparison.volume == "different"]
    assert comparisons
    for comparison in comparisons:
        assert sum(note.startswith("Volumes differ") for note in comparison.notes) == 1


def test_braces_in_a_value_are_not_expanded():
    assert format_note("unused_limit", metric="{ne}") == "{ne} has a limit, but no arm has that metric."
