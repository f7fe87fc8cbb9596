import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from replay import InputError, read_log, sweep
from replay.metrics.aggregates import compute_buckets
from replay.output.sweep.page import build_sweep_page
from tests.sweeps.fixtures import FAST_SCENARIO, ROOT, render_text, run_sweep

AFTER_GRID = {"policy.after": [2, 5, 10, 20, 1000]}
RULE_SETTINGS = {"policy": "backoff:after=3,rest=20m", "arms": "feedback", "fatigue_correction": "off"}


@pytest.fixture(scope="module")
def rule_sweep(log):
    return run_sweep(log, AFTER_GRID, max_loss="15%", **RULE_SETTINGS)


def test_the_choice_shows_the_fewest_ads_within_max_loss(rule_sweep):
    choice = rule_sweep.choice
    losses = [-trial.revenue_change.value for trial in choice.trials]
    assert [trial.shown_change for trial in choice.trials] == sorted(trial.shown_change for trial in choice.trials)
    assert 0 < choice.chosen < 4
    assert losses[choice.chosen] <= 0.15 < min(losses[: choice.chosen])
    assert list(rule_sweep.table["chosen"]) == [index == choice.chosen for index in range(5)]


def test_the_choice_is_reported_as_flags_and_a_description(rule_sweep):
    after = AFTER_GRID["policy.after"][rule_sweep.choice.chosen]
    assert rule_sweep.choice.flags == f"--policy backoff:after={after},rest=20m"
    assert rule_sweep.answer.startswith(
        f"{rule_sweep.choice.flags} withholds the most ads within a 15% loss of revenue."
    )
    assert f"ignored {after} ads in a row" in rule_sweep.choice.handover
    assert rule_sweep.choice.handover in render_text(rule_sweep)
    assert f"{rule_sweep.choice.held_out.revenue_change.value:.1%}" in rule_sweep.answer
    chart = next(chart for section in build_sweep_page(rule_sweep).sections for chart in section.charts)
    assert chart.points[-1].y == -rule_sweep.choice.held_out.revenue_change.value


def test_selection_and_evaluation_use_disjoint_users(log, log_path, rule_sweep):
    frame = pd.read_parquet(log_path)
    selection_mask = np.concatenate([compute_buckets(batch.cluster) % 2 == 0 for batch in log.iter_batches(5000)])
    noise = np.random.default_rng(0).uniform(0.9, 1.1, len(frame))
    repriced = [
        run_sweep(
            read_log(frame.assign(value=frame["value"] * np.where(half_mask, noise, 1))),
            AFTER_GRID,
            max_loss=0.15,
            **RULE_SETTINGS,
        )
        for half_mask in (selection_mask, ~selection_mask)
    ]

    def get_revenue_changes(result):
        return [trial.revenue_change for trial in result.choice.trials], result.choice.held_out.revenue_change

    trials, held_out = get_revenue_changes(rule_sweep)
    assert [
        (new_trials == trials, new_held_out == held_out)
        for new_trials, new_held_out in map(get_revenue_changes, repriced)
    ] == [
        (False, True),
        (True, False),
    ]


def test_nothing_is_chosen_if_no_candidate_passes(log):
    strict = run_sweep(log, {"policy.after": [1, 2]}, max_loss="1%", **RULE_SETTINGS)
    assert (strict.choice.chosen, strict.choice.flags) == (None, "")
    assert strict.answer.startswith("No setting that withholds ads stays within a 1% loss of revenue.")
    assert "The nearest is policy.after=2" in strict.answer
    assert strict.conclusion.startswith("Not worth")
    idle = run_sweep(log, {"policy.after": [1, 1000]}, max_loss="1%", **RULE_SETTINGS)
    assert (idle.choice.chosen, idle.choice.flags) == (None, "")


def test_the_description_of_a_paced_policy_has_its_threshold(log):
    paced = run_sweep(log, {"keep": [0.3, 0.9]}, max_loss="20%", objective="clicks", arms="trimmed")
    assert paced.choice.flags == "--policy threshold --keep 0.9"
    assert f"{paced.runs[1].result.arms['trimmed'].threshold:.4g}" in paced.choice.handover


def test_a_resumed_sweep_makes_the_same_choice(log, rule_sweep, tmp_path):
    for _ in range(2):
        assert (
            sweep(log, AFTER_GRID, FAST_SCENARIO.having(**RULE_SETTINGS), max_loss=0.15, workers=1, out=tmp_path)
            == rule_sweep
        )


@pytest.mark.parametrize(
    ("vary", "options", "message"),
    [
        (AFTER_GRID, {"max_loss": "1"}, "For one percent, give 1%"),
        (AFTER_GRID, {"max_loss": "1%", "objective": "ne"}, "use --margin"),
        (AFTER_GRID, {"objective": "revenu"}, "Did you mean revenue"),
        (AFTER_GRID | {"pricing": "cpc,cpm"}, {"max_loss": "1%"}, "pricing is not a choice"),
        (AFTER_GRID, {"max_loss": "1%", "arms": "online"}, "only paced to the rule's volume"),
        ({"window": "1m,1h"}, {"max_loss": "1%", "policy": "threshold", "keep": 1}, "shows them all"),
    ],
)
def test_invalid_selection_criteria_are_rejected(log, vary, options, message):
    with pytest.raises(InputError, match=message):
        run_sweep(log, vary, **RULE_SETTINGS | options)


def test_revenue_cannot_be_the_objective_of_a_log_without_values(log_path):
    with pytest.raises(InputError, match="no value column"):
        run_sweep(
            read_log(pd.read_parquet(log_path).drop(columns="value")), AFTER_GRID, objective="revenue", **RULE_SETTINGS
        )


def test_the_reported_command_reproduces_the_sweep_and_rejects_keep(log_path, rule_sweep):
    arguments = [
        str(log_path) if argument == "YOUR_LOG" else argument
        for argument in shlex.split(build_sweep_page(rule_sweep).command)[1:]
    ]
    command = [sys.executable, ROOT / "cli.py", *arguments, "--workers", "1", "--json"]
    assert json.loads(subprocess.check_output(command)) == rule_sweep.model_dump(mode="json")
    rejected = subprocess.run([*command, "--keep", "0.7"], capture_output=True, text=True)
    assert (rejected.returncode, "Remove --keep" in rejected.stderr) == (2, True)
