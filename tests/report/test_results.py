"""Rendering, saving, loading and comparing results in the Python API."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import replay
from replay import InputError, Result
from replay.api import report
from replay.api.report import PAGES
from tests.report.results import RESULT_FACTORIES, run_inspection, run_replay, to_api_result

ROOT = Path(__file__).parents[2]


def test_every_page_type_has_a_result_factory():
    assert PAGES.keys() <= {base.__name__ for factory in RESULT_FACTORIES.values() for base in type(factory()).__mro__}


@pytest.mark.parametrize("kind", [kind for kind in RESULT_FACTORIES if kind != "compare"])
def test_a_result_round_trips_through_save_and_load(kind, tmp_path):
    result = to_api_result(RESULT_FACTORIES[kind]())
    result.save(tmp_path)
    for path in tmp_path, tmp_path / "result.json":
        loaded = replay.load(path)
        assert (type(loaded), loaded.to_json(), str(loaded)) == (type(result), result.to_json(), str(result))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Cannot read"),
        ("time,arm\n", "is not JSON"),
        ("[1]", "is not a result"),
        ((ROOT / "examples/baseline.json").read_text(), "is not a result"),
        ('{"format": 2, "timeline": []}', "needs a later version"),
        ('{"format": 1, "timeline": []}', "is damaged, at version"),
    ],
    ids=lambda text: str(text)[:20],
)
def test_load_rejects_an_invalid_file_and_states_the_cause(tmp_path, text, cause):
    if text:
        (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        replay.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("replay", {"arms": {}}, "the arm 'feedback', which is not in `arms`"),
        ("sweep", {"runs": []}, "refers to a run"),
    ],
)
def test_load_rejects_a_result_with_a_dangling_reference(tmp_path, kind, changes, cause):
    stored = json.loads(to_api_result(RESULT_FACTORIES[kind]()).to_json())
    (tmp_path / "result.json").write_text(json.dumps(stored | changes | {"decision": None}))
    with pytest.raises(InputError, match=cause):
        replay.load(tmp_path)


def test_a_rendering_error_keeps_the_data_and_deletes_the_stale_report(tmp_path, monkeypatch):
    Result(run_replay(keep=1)).save(tmp_path)
    monkeypatch.setattr(report, "render_report", lambda *_: 1 / 0)
    with pytest.raises(InputError, match=r"result\.json is saved.*ZeroDivisionError"):
        Result(run_replay()).save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["result.json", "timeline.csv"]
    assert json.loads((tmp_path / "result.json").read_text())["scenario"]["keep"] == 0.8


def test_compare_returns_the_differing_settings_and_both_values(tmp_path):
    a, b = run_replay(), run_replay(keep=1, arms="static,online")
    (tmp_path / "b.json").write_text(Result(b).to_json())
    diff = replay.compare(Result(a), tmp_path / "b.json")
    assert diff.settings.keys() == {"arms", "keep"}
    old, new = a.arms["online"].ctr, b.arms["online"].ctr
    assert list(diff.table.loc["online", "ctr"]) == [old, new, new / old - 1]
    assert list(diff.table.loc["feedback", "ctr"].isna()) == [False, True, True]
    assert "may be chance" in " ".join(str(diff).split())
    assert "Not like for like" not in str(diff)


def test_compare_warns_of_different_traffic_and_omits_rates_with_too_few_clicks():
    diff = replay.compare(run_replay(), run_replay("sparse"))
    assert "Not like for like" in str(diff)
    assert set(diff.table.index.get_level_values("metric")) == {"show_rate", "clicks"}
    with pytest.raises(InputError, match="results of run or simulate"):
        replay.compare(run_replay(), run_inspection())


def test_generate_gives_the_same_log_as_a_table_and_as_a_file(tmp_path):
    replay.generate(500, tmp_path / "ads.parquet", seed=2, ctr=0.3)
    table = replay.generate(500, seed=2, ctr=0.3)
    assert replay.read_log(table).fingerprint == replay.read_log(tmp_path / "ads.parquet").fingerprint
    with pytest.raises(InputError, match="ctr"):
        replay.generate(500, ctrr=0.3)


def test_the_example_notebook_runs_and_renders_its_results(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.get("name") == "stderr" or output.output_type == "error"] == []
    pages = [page for output in outputs if "adreplay" in (page := output.get("data", {}).get("text/html", ""))]
    assert [("<table" in page, "<svg" in page) for page in pages] == [(True, True), (True, True), (True, False)]
