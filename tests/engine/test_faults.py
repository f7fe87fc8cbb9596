"""Fault syntax, fault schedules, and incident reports."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay import InputError, Scenario, read_log, run
from replay.experiments.generate import generate_table
from simulator.durations import DAY, HOUR, format_duration, format_time, parse_duration, parse_time
from simulator.faults import specs
from simulator.faults.injection import NO_EFFECT, Episodes, compute_fault_effect
from simulator.faults.specs import FaultSpec
from tests.engine.harness import START_US, make_plan, make_source, make_stationary_log


def draw_episodes(text, seed=0, warmup_us=0, days=10):
    return Episodes.from_fault(FaultSpec.parse(text), seed, START_US, START_US + warmup_us, START_US + days * DAY)


@pytest.mark.parametrize(
    ("text", "expected"), [("12364m", "8d14h4m"), ("36h", "36h"), ("48h", "2d"), ("150s", "2m30s"), ("0.5s", "500ms")]
)
def test_a_duration_is_formatted_with_mixed_units(text, expected):
    assert format_duration(parse_duration(text)) == expected


@given(st.integers(0, 1000 * DAY))
def test_a_duration_round_trips_through_text(duration_us):
    assert parse_duration(format_duration(duration_us)) == duration_us


@pytest.mark.parametrize(
    "schedule",
    [
        "start=1d,end=26h",
        "start=2023-11-15T22:13:20Z,duration=2h",
        "start=2023-11-15 22:13:20,end=2023-11-16T02:13:20+02:00",
        "start=1d,end=2023-11-16 00:13:20 UTC",
    ],
)
def test_start_and_end_may_be_clock_times(schedule):
    episodes = draw_episodes(f"click-outage:{schedule}")
    assert (episodes.starts_us.tolist(), episodes.ends_us.tolist()) == ([START_US + DAY], [START_US + 26 * HOUR])
    assert FaultSpec.parse(str(episodes.fault)) == episodes.fault


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash:start=14:00", "nor a date and time"),
        ("crash:start=2023-02-30", "nor a date and time"),
        ("crash:start=9999-12-31T23:00-05:00", "nor a date and time"),
        ("crash:start=1d,end=2d,duration=1d", "Keep one"),
        ("click-outage:start=1d", "needs start= with duration= or end="),
        ("click-outage:start=20h,end=10h", "must end after it starts"),
        ("click-outage:start=2020-01-01,duration=1h", "between the end of warm-up, at 2023-11-15T"),
        ("click-lag:start=20h,duration=1h", "needs delay="),
        ("overflow:start=20h,duration=1h,capacity=5,scope=stream", "cannot have scope=stream"),
    ],
)
def test_the_error_for_an_invalid_fault_names_the_cause(fault, message):
    with pytest.raises(InputError, match=message):
        make_plan(make_stationary_log(0, 100, 24, 0.1), fault=fault)


def test_a_fault_class_without_apply_cannot_be_instantiated(monkeypatch):
    monkeypatch.setattr(specs, "FAULT_KINDS", {})

    @dataclass(frozen=True)
    class IncompleteFault(FaultSpec, kind="incomplete"):
        pass

    with pytest.raises(TypeError, match="apply"):
        FaultSpec.parse("incomplete:start=1h,duration=1h")


def test_reading_a_fault_does_not_import_numpy():
    code = (
        "import sys, simulator.faults.specs as specs; specs.FaultSpec.parse('crash:start=1h'); "
        "sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_episodes_depend_on_the_seed_and_the_schedule_alone():
    expected_us = draw_episodes("click-loss:mtbf=6h,mttr=1h,rate=0.5").starts_us
    assert len(expected_us) > 20
    for other in ("click-loss:mtbf=6h,mttr=1h,rate=0.51,scope=stream", "crash:mtbf=360m,mttr=1h"):
        assert np.array_equal(draw_episodes(other).starts_us, expected_us)
    nested_us = draw_episodes("crash:mtbf=6h,mttr=1h", warmup_us=2 * DAY, days=5).starts_us
    assert np.array_equal(
        nested_us[nested_us > START_US + 2 * DAY],
        expected_us[(expected_us > START_US + 2 * DAY) & (expected_us <= START_US + 5 * DAY)],
    )
    assert draw_episodes("crash:mtbf=6h,mttr=1h", seed=1).starts_us[0] != expected_us[0]


@pytest.mark.parametrize(("kind", "field"), [("click-loss", "click_lost"), ("click-flood", "false_click")])
def test_a_higher_rate_affects_a_superset_of_rows(kind, field):
    batch = next(make_source(make_stationary_log(0, 5000, 48, 0.1)).batches())
    low, high = (
        compute_fault_effect([draw_episodes(f"{kind}:mtbf=3h,mttr=3h,rate={rate}")], batch)[field]
        for rate in (0.4, 0.5)
    )
    assert not (low & ~high).any()
    assert low.sum() / high.sum() == pytest.approx(0.8, abs=0.05)
    assert compute_fault_effect([draw_episodes(f"{kind}:start=5d,duration=1h,rate=1")], batch) is NO_EFFECT


@pytest.fixture(scope="module")
def log():
    return read_log(generate_table(60_000, days=3, ctr=0.1))


def test_an_incident_has_clock_times_and_a_cost_against_the_fault_free_run(log):
    fault_free = Scenario(arms="online", model="lr", min_score=0.06)
    start_time = format_time(log.start_us + 40 * HOUR)
    fault_free_result = run(log, fault_free).findings
    guarded, unguarded = (
        run(log, fault_free.having(fault=f"click-outage:start={start_time},duration=6h", guard=guard)).findings
        for guard in ("cusum", "off")
    )
    (caught,), (missed,) = guarded.incidents, unguarded.incidents
    (span,), (trip,) = caught.spans, guarded.arms["online"].guard.trips
    assert (span.start, span.caught) == (start_time, trip.at)
    assert span.caught < span.end < trip.resumed <= span.recovered
    assert parse_time(span.recovered) - parse_time(span.end) == caught.seconds_to_recover * 1e6
    assert caught.verdict.startswith("The guard caught it")
    assert missed.spans[0].caught is None

    lost = missed.cost.clicks_lost
    assert lost.value == missed.clicks_lost == fault_free_result.arms["online"].clicks - unguarded.arms["online"].clicks
    assert caught.cost.clicks_lost.high < lost.low < lost.value < lost.high
    assert missed.added_log_loss == pytest.approx(
        unguarded.arms["online"].log_loss / fault_free_result.arms["online"].log_loss - 1
    )
    assert caught.timeline_without == fault_free_result.timeline


def test_each_arm_has_its_own_faults_and_one_that_shows_every_ad_loses_no_clicks(log):
    arms = {"fault_free": {}, "broken": {"fault": "click-outage:start=40h,duration=6h", "guard": "off"}}
    (incident,) = run(log, Scenario(model="lr", keep=1, arm=arms)).findings.incidents
    assert (incident.arm, incident.verdict, incident.cost.clicks_lost) == ("broken", "The guard was off.", None)
    assert incident.cost.added_log_loss.low > 0
