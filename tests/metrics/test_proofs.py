"""A few worlds of benchmarks/proof, run through the engine. A sample this small detects only large errors."""

import pandas as pd

from benchmarks.proof import fatigue
from benchmarks.proof.intervals import run_study

ROW_COUNT = 20_000


def test_replay_is_unbiased_and_its_intervals_have_nominal_coverage():
    worlds = run_study("coverage", range(20), ROW_COUNT)
    z = (worlds.value - worlds.truth) / ((worlds.high - worlds.low) / (2 * 1.96))
    assert (z.abs() < 1.96).mean() >= 0.88
    assert abs(z.mean()) < 0.45
    assert z.std() > 0.55


def test_feedback_with_no_signal_has_no_significant_gain():
    worlds = run_study("no-signal", range(10), ROW_COUNT).query("comparison == 'feedback / online'")
    assert (worlds.low > 0).sum() <= 1


def test_keep_0799_has_no_significant_gain_over_0801():
    worlds = run_study("volume", range(10), ROW_COUNT).query("comparison == '0.799, corrected'")
    assert (worlds.low > 0).sum() <= 1


def test_the_correction_covers_the_truth_more_often_than_plain_replay():
    worlds = pd.DataFrame([row for index in range(6) for row in fatigue.measure_world("all_together", index, 40_000)])
    summary = fatigue.summarize_errors(worlds[worlds.step == "total"])
    assert summary["holds"] > max(80, summary["plain holds"])
    assert abs(summary["mean error"]) < abs(summary["plain error"])
