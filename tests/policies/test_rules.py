"""Tests rules against a reference that processes one impression at a time, and scans the user's history for each."""

from copy import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.counts import Clicked, Ignored, Shown
from simulator.durations import SECOND, parse_duration
from simulator.events import Batch, Schema
from simulator.faults.injection import MISSED_CLICK, FaultyStream
from simulator.policy_specs import parse_policy
from simulator.serving.counters import ADD, CLICK, READ, Counter
from simulator.serving.server import FeatureState, Server
from simulator.sessions import SessionTracker
from simulator.specs import DeliverySpec

GAP_US = 12 * SECOND
WARMUP_SECONDS = 40


def generate_log(seed, row_count=300, seconds=300, user_count=5):
    """Integer seconds and few users, so that ads, clicks and expiry times often coincide. User 0 is anonymous."""
    rng = np.random.default_rng(seed)
    return Batch(
        row=np.arange(row_count),
        time_us=(10**9 + np.sort(rng.integers(0, seconds // 2, row_count) * 2 + (rng.random(row_count) < 0.2)))
        * SECOND,
        key=rng.integers(1, 2**63, row_count).astype(np.uint64),
        user=rng.integers(0, user_count + 1, row_count).astype(np.int32),
        cluster=np.ones(row_count, np.uint64),
        clicked=rng.random(row_count) < 0.3,
        delay_us=rng.integers(0, 40, row_count) * SECOND * (rng.random(row_count) < 0.8),
        ad_type=np.zeros(row_count, np.uint64),
        dwell_us=np.full(row_count, -1),
        value=rng.random(row_count),
        ids=np.zeros((row_count, 0), np.int32),
        numeric=rng.integers(1, 6, (row_count, 1)).astype(np.float32) / 8,  # the score, often tied
        raw=pa.table({"campaign": rng.choice(np.array(["a", "b", "c", None]), row_count).tolist()}),
    )


def split_log(log, chunk_rows, *boundaries):
    log = replace(log, session=SessionTracker([GAP_US]).assign_sessions(log)[GAP_US])
    starts = log.time_us.searchsorted(log.time_us[::chunk_rows])
    return [log[start:stop] for start, stop in pairwise(np.unique([*starts, *boundaries, len(log)]))]


def count_warmup_rows(log):
    return int(log.time_us.searchsorted(log.time_us[0] + WARMUP_SECONDS * SECOND))


def run_server(policy, log, chunk_rows=1000, feedback=None, user_model=None, stream=None):
    """Return which ads are shown after the warm-up. The model's score is the log's only numeric feature."""
    state = FeatureState(SimpleNamespace(session_gap_us=GAP_US, feedback=feedback), Schema((), ("score",)), user_model)
    server, warmup_rows, shown = (
        Server(state, DeliverySpec(parse_policy(policy), None, None, 0.0), 0),
        count_warmup_rows(log),
        [],
    )
    for batch in split_log(log, chunk_rows, warmup_rows):
        if batch.row[0] < warmup_rows:
            server.warm_up(batch)
            continue
        if batch.row[0] == warmup_rows:
            server.start(SimpleNamespace(predict=lambda features, rows: features.values[rows, 0].astype(float)))
        result = server.load_batch(batch, state.create_frame(batch), stream and stream(batch))
        for now_us in [*batch.time_us[::50], batch.time_us[-1]]:
            server.serve_through(now_us)
        shown += result.shown.tolist()
    return shown


def compute_count(log, row, shown_rows, count):
    """Return the value of `count` for `row`, given the `shown_rows` before it."""
    time_us, keys = log.time_us, log.raw["campaign"].to_pylist()
    now_us, span = time_us[row], count.rest if isinstance(count, Ignored) else count.per
    ads = [ad for ad in shown_rows if log.user[ad] == log.user[row] != 0 and (not count.by or keys[ad] == keys[row])]
    if span == "session":
        user_times_us = time_us[: row + 1][log.user[: row + 1] == log.user[row]]
        start_us = max((later for earlier, later in pairwise(user_times_us) if later - earlier > GAP_US), default=0)
        ads = [ad for ad in ads if time_us[ad] >= start_us]
    elif isinstance(count, Ignored):
        reset_indices = np.flatnonzero(np.diff([*time_us[ads], now_us]) >= parse_duration(span))
        ads = ads[max(reset_indices, default=-1) + 1 :]
    else:
        ads = [ad for ad in ads if now_us - time_us[ad] < parse_duration(span)]
    arrived = [log.clicked[ad] and time_us[ad] + log.delay_us[ad] < now_us for ad in ads]
    if isinstance(count, Ignored):
        return [*reversed(arrived), True].index(True)
    return sum(arrived) if isinstance(count, Clicked) else len(ads)


def run_reference(log, count, limit):
    warmup_rows = count_warmup_rows(log)
    shown_rows = list(range(warmup_rows))
    for row in sorted(
        range(warmup_rows, len(log)), key=lambda row: (log.time_us[row], -log.numeric[row, 0], log.key[row])
    ):
        if compute_count(log, row, shown_rows, count) < limit:
            shown_rows.append(row)
    return [row in shown_rows for row in range(warmup_rows, len(log))]


class LoggedClickUsers:
    """A user model that returns the clicks of `log`, which the server can learn only through `simulate_clicks`."""

    def __init__(self, log):
        self.clicked = log.clicked

    def simulate_clicks(self, batch, rows, shown):
        return self.clicked[batch.row[rows]]


RULES = {
    "backoff:after=3,rest=20s": (Ignored("20s"), 3),
    "backoff:after=1,rest=6s": (Ignored("6s"), 1),
    "frequency-cap:ads=4,per=30s": (Shown("30s"), 4),
    "frequency-cap:ads=2,per=40s,by=campaign": (Shown("40s", "campaign"), 2),
    "frequency-cap:ads=3,per=session": (Shown("session"), 3),
    "frequency-cap:ads=1,per=session,by=campaign": (Shown("session", "campaign"), 1),
    "min-gap:gap=8s": (Shown("8s"), 1),
}
SERVING_STRATEGIES = {
    "seed": st.integers(0, 9999),
    "chunk_rows": st.sampled_from([1000, 1, 23]),
    "has_user_model": st.booleans(),
}


def assert_matches_reference(policy, count, limit, seed, chunk_rows, has_user_model, feedback=None):
    log = generate_log(seed)
    expected = run_reference(log, count, limit)
    input_log = replace(log, clicked=~log.clicked) if has_user_model else log
    assert (
        run_server(policy, input_log, chunk_rows, feedback, LoggedClickUsers(log) if has_user_model else None)
        == expected
    )


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=10)
@given(**SERVING_STRATEGIES, feedback=st.sampled_from([None, "all"]))
def test_builtin_rule_matches_reference(rule, seed, chunk_rows, has_user_model, feedback):
    assert_matches_reference(rule, *RULES[rule], seed, chunk_rows, has_user_model, feedback)


@pytest.fixture(scope="module")
def write_rule(tmp_path_factory):
    def write_plugin(expression, **attributes):
        path = tmp_path_factory.mktemp("plugin") / "mine.py"
        lines = [f"    {name} = {value!r}" for name, value in attributes.items()]
        header = ["from policies.counts import Clicked, Ignored, Shown", "class Mine:"]
        path.write_text("\n".join([*header, *lines, f"    def show(self, wave): return {expression}"]))
        return f"{path}:Mine"

    return write_plugin


@pytest.mark.parametrize(
    "count",
    [Shown("40s", "campaign"), Clicked("50s"), Clicked("session", "campaign"), Ignored("session", "campaign")],
    ids=str,
)
@settings(max_examples=8)
@given(**SERVING_STRATEGIES)
def test_plugin_rule_with_count_matches_reference(write_rule, count, seed, chunk_rows, has_user_model):
    assert_matches_reference(
        write_rule("wave.mine < 2", counts={"mine": count}), count, 2, seed, chunk_rows, has_user_model
    )


def test_frequency_cap_is_never_exceeded():
    log = generate_log(1, row_count=20_000, seconds=4000, user_count=40)
    shown = np.array([False] * count_warmup_rows(log) + run_server("frequency-cap:ads=3,per=1m,by=campaign", log, 777))
    campaign, max_counts = np.array(log.raw["campaign"].to_pylist()), set()
    for user in range(1, 41):
        for key in "abc":
            times = log.time_us[shown & (log.user == user) & (campaign == key)]
            max_counts.add((times.searchsorted(times + 60 * SECOND) - np.arange(len(times))).max())
    assert max(max_counts) == 3
    assert shown[count_warmup_rows(log) :][log.user[count_warmup_rows(log) :] == 0].all()


@pytest.mark.parametrize("count", [Shown("1m", "campaign"), Shown("session", "campaign"), Ignored("1m")], ids=str)
def test_counter_memory_is_bounded_by_active_users(count):
    log = generate_log(0, row_count=100_000, seconds=100_000)
    log = replace(log, user=(1 + log.row // 5).astype(np.int32))
    counter = Counter(count, GAP_US)
    for batch in split_log(log, 200):
        counter.load_batch(batch, np.ones(len(batch), bool), batch.clicked, FaultyStream.create_fault_free(batch))
        counter.process_rows(np.arange(len(batch)), READ | ADD | CLICK)
    assert len(counter._slots) <= 1000
    assert len(counter._pool.events) <= 2000


def test_stream_faults_affect_rule_counts():
    log, rule = generate_log(3), "backoff:after=3,rest=20s"
    shown_without_clicks = run_server(
        rule, log, stream=lambda batch: FaultyStream(np.full(len(batch), MISSED_CLICK, "u1"), batch.delay_us)
    )
    assert shown_without_clicks == run_reference(
        replace(log, clicked=log.clicked & (log.row < count_warmup_rows(log))), *parse_policy(rule).get_limit()
    )
    assert shown_without_clicks != run_server(rule, log)


def test_plugin_rule_reads_columns_and_decides_anonymous_rows(write_rule):
    log = generate_log(0)
    shown = run_server(write_rule("wave['campaign'] != 'a'", columns=["campaign"]), log, 23)
    assert shown == [key != "a" for key in log.raw["campaign"].to_pylist()[count_warmup_rows(log) :]]


@pytest.mark.parametrize("feedback", [None, "session"])
def test_plugin_rule_reads_feedback_with_any_model_and_treats_anonymous_as_new_user(write_rule, feedback):
    log = generate_log(0)
    log = log[np.unique(log.time_us, return_index=True)[1]]
    log = replace(log, row=np.arange(len(log)))
    shown = run_server(write_rule("wave.session_shown < 2"), log, 23, feedback)
    assert shown == run_reference(log, Shown("session"), 2)
    assert not all(shown)
