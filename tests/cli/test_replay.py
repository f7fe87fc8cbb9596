import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.real_logs import DATA_DIRECTORY
from replay import InputError, Scenario, cli, read_log, run
from replay.experiments.generate import generate_file
from tests.markers import requires_real_logs

FAST_FLAGS = ["--model", "lr", "--publish-every", "1h"]


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "ads.csv"
    generate_file(path, 8000, ctr=0.1, days=3)
    return path


@pytest.fixture
def run_adreplay(monkeypatch, capsys, tmp_path):
    """Return a function that runs the command in an empty directory and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["adreplay", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return call_main


def test_json_is_strict_and_matches_the_saved_files_and_the_python_api(run_adreplay, log_path):
    status, stdout, _ = run_adreplay("replay", "--log", log_path, *FAST_FLAGS, "--json", "--out", "out")
    findings = json.loads(stdout, parse_constant=pytest.fail)
    result = run(read_log(pd.read_csv(log_path)), Scenario(model="lr", publish_every="1h"))

    assert status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["report.html", "result.json", "timeline.csv"]
    assert json.loads(Path("out/result.json").read_text()) == findings
    assert result.arms["ne"].to_dict() == {arm: metrics["ne"] for arm, metrics in findings["arms"].items()}
    assert result.comparisons["ctr_lift.low"].tolist() == [
        comparison["ctr_lift"]["low"] for comparison in findings["comparisons"]
    ]
    assert (
        result.timeline["clicks"].sum()
        == pd.read_csv("out/timeline.csv")["clicks"].sum()
        == result.arms["clicks"].sum()
    )
    assert [(comparison["arm"], comparison["against"]) for comparison in findings["comparisons"]] == [
        ("trimmed", "static"),
        ("online", "trimmed"),
        ("feedback", "online"),
        ("online", "static"),
        ("feedback", "static"),
    ]


def test_metrics_match_scikit_learn_on_the_predictions(run_adreplay, log_path):
    findings = json.loads(
        run_adreplay("replay", "--log", log_path, *FAST_FLAGS, "--json", "--predictions", "scores.parquet")[1]
    )
    logged = pd.read_csv(log_path, dtype={"impression_id": str}).set_index("impression_id")
    predictions = pd.read_parquet("scores.parquet")

    assert set(predictions["arm"]) == set(findings["arms"])
    for arm, rows in predictions.groupby("arm"):
        metrics = findings["arms"][arm]
        assert rows["clicked"].tolist() == logged["click_time"].notna()[rows["impression_id"]].tolist()
        assert (len(rows), rows["shown"].sum()) == (metrics["opportunities"], metrics["shown"])
        assert rows["clicked"][rows["shown"]].mean() == pytest.approx(metrics["ctr"])
        assert log_loss(rows["clicked"], rows["score"]) == pytest.approx(metrics["log_loss"])
        assert roc_auc_score(rows["clicked"], rows["score"]) == pytest.approx(metrics["auc"], abs=1e-4)


def test_the_order_of_rows_and_the_file_format_do_not_matter(log_path, tmp_path):
    shuffled = tmp_path / "shuffled.parquet"
    pd.read_csv(log_path, dtype=str).sample(frac=1, random_state=0).to_parquet(shuffled)
    scenario = Scenario(trees=4, publish_every="1h")
    assert run(read_log(shuffled), scenario).findings == run(read_log(log_path), scenario).findings


def test_flags_override_the_config_file_and_the_stored_scenario_round_trips(run_adreplay, log_path):
    Path("drill.toml").write_text(
        'window = "300s"\nkeep = 0.5\narms = ["online"]\n'
        '[[fault]]\nkind = "click-loss"\nstart = "2d"\nduration = "2h"\nrate = 0.5'
    )
    stored = json.loads(
        run_adreplay("replay", "--log", log_path, *FAST_FLAGS, "--config", "drill.toml", "--keep", 1, "--json")[1]
    )
    scenario = Scenario(**stored["scenario"])
    assert (scenario.window, scenario.keep, stored["scenario"]["fault"]) == (
        "5m",
        1,
        ["click-loss:start=2d,duration=2h,rate=0.5"],
    )
    assert json.loads(run_adreplay("replay", "--log", log_path, *scenario.flags(), "--json")[1]) == stored


def test_incident_cost_is_relative_to_the_fault_free_run(log_path):
    scenario = Scenario(model="lr", arms="online", min_score=0.05, guard="off")
    fault_free = run(read_log(log_path), scenario).findings.arms["online"]
    faulty = run(read_log(log_path), scenario.having(fault="click-outage:start=30h,duration=12h")).findings
    (incident,), online = faulty.incidents, faulty.arms["online"]

    assert incident.added_log_loss == pytest.approx(online.log_loss / fault_free.log_loss - 1)
    assert incident.clicks_lost == fault_free.clicks - online.clicks > 0
    assert 0 < incident.bad_examples_learned == incident.bad_labels <= online.joiner.lost
    assert incident.seconds_to_recover > 0
    assert incident.seconds_to_detect is None


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("click-outage:start=30h,duration=12h", "The guard caught it after"),
        ("click-outage:start=36h,duration=20m", "It was too small to detect"),
        ("impression-outage:start=30h,duration=12h", "It made no label wrong"),
    ],
)
def test_an_incident_reports_the_guard_verdict(log_path, fault, verdict):
    findings = run(read_log(log_path), Scenario(model="lr", arms="online", fault=fault)).findings
    assert findings.incidents[0].verdict.startswith(verdict)
    assert findings.arms["online"].guard.false_alarms == 0
    assert any(note.startswith("Pacing hides") for note in findings.notes)


def test_click_counts_add_up_when_seeds_are_averaged(log_path):
    scenario = Scenario(model="lr", arms="online", publish_every="1h", repeats=3, fault="crash:mtbf=3h,mttr=10m")
    online = run(read_log(log_path), scenario).findings.arms["online"]
    assert online.joiner.joined + online.joiner.late + online.joiner.lost == online.clicks
    assert online.joiner.lost > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--window", "10"], "--window: '10' is not a duration"),
        (["--keep", "1.5"], "--keep: Input should be less than or equal to 1"),
        (["--keep", "nan"], "--keep"),
        (["--keep", "0.01"], "--explore 0.05 is part of --keep"),
        (["--model", "gdbt"], "Did you mean gbdt?"),
        (["--arms", "static,onlin"], "Did you mean online?"),
        (["--warmup", "100%"], "below 100%"),
        (["--warmup", "30d"], "leaves nothing to score"),
        (["--retrain-every", "0"], "longer than 0"),
        (["--min-score", "0.1", "--policy", "backoff"], "--min-score is a floor"),
        (["--fault", "click-outge:start=1d,duration=1h"], "Did you mean click-outage?"),
        (["--fault", "click-outage:start=1d,durration=1h"], "Did you mean duration?"),
        (["--fault", "click-loss:start=1d,duration=1h"], "needs rate="),
        (["--fault", "click-loss:start=1d,duration=1h,rate=50"], "at most 1"),
        (["--fault", "crash:start=9d"], "outside the replayed span"),
        (["--fault", "click-outage:start=1h,duration=1h"], "outside the replayed span"),
        (["--fault", "crash:mtbf=1ms,mttr=1ms"], "Lengthen mtbf"),
        (["--config", "absent.toml"], "Cannot read absent.toml"),
        (["--policy", "absent.py:make"], "The policy absent.py:make"),
    ],
)
def test_an_invalid_flag_gives_one_error_message_and_no_output(run_adreplay, log_path, flags, message):
    status, stdout, stderr = run_adreplay(
        "replay", "--log", log_path, "--out", "out", "--predictions", "p.parquet", *flags
    )
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "bad.csv"),
        ("", "bad.csv"),
        ("timestamp,clicked\n", "no impressions"),
        ("when_,clicked\n1,0\n", "--column timestamp="),
        ("timestamp,clicked\n2024-01-01,0\nsoon,1\n", "soon"),
    ],
)
def test_an_invalid_log_gives_an_error_message_and_no_output(run_adreplay, text, message):
    if text is not None:
        Path("bad.csv").write_text(text)
    status, stdout, stderr = run_adreplay("replay", "--log", "bad.csv", "--out", "out")
    assert (status, stdout, Path("out").exists()) == (2, "", False)
    assert message in stderr


def test_an_input_is_never_overwritten(run_adreplay, log_path):
    before = log_path.read_bytes()
    status, _, stderr = run_adreplay("replay", "--log", log_path, "--predictions", log_path)
    assert (status, log_path.read_bytes()) == (2, before)
    assert "is an input" in stderr


def test_a_mistyped_setting_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean publish-every"):
        Scenario(publish_evry="1h")


@requires_real_logs
def test_ipinyou_has_too_few_clicks_to_compare(run_adreplay):
    status, stdout, _ = run_adreplay("replay", "--log", DATA_DIRECTORY / "ipinyou")
    assert status == 0
    assert stdout.startswith("There are too few clicks to judge by.")
    assert "32 clicks" in stdout
    assert "41,999 impressions" in stdout
