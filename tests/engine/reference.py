"""A deliberately naive simulator: one SimPy process for each impression, and features computed by scanning the history.

It shares the model, the pacer and the keyed random draws with the engine, which have tests of their own.
`reference_training.py` has the components downstream of the joiner.
"""

from dataclasses import dataclass
from math import nan
from types import SimpleNamespace

import numpy as np
import simpy

from policies.pacer import TIE_BITS, Pacer
from policies.priorities import PRIORITIES
from simulator.models.contract import FeatureLayout, Features
from simulator.models.inputs import create_model
from simulator.random import draw_uniform
from simulator.serving.features import FEEDBACK_FEATURES, FEEDBACK_WIDTH
from tests.engine.reference_training import CLICK, CLOSE, IMPRESSION, PACE, PHASES, NaiveTrainer


@dataclass
class Ad:
    time_us: int
    ad_type: int
    dwell_us: int
    shown: bool = False
    click_us: int | None = None  # set when the click arrives


def compute_features(past, now_us, ad_type, gap_us, has_dwell):
    """Compute `FEEDBACK_FEATURES` from `past`, one user's earlier opportunities."""
    past = [ad for ad in past if ad.time_us < now_us]
    times = [*(ad.time_us for ad in past), now_us]
    start = max((index for index in range(1, len(times)) if times[index] - times[index - 1] > gap_us), default=0)
    history, session = ([ad for ad in ads if ad.shown] for ads in (past, past[start:]))

    def list_clicked(ads):
        return sorted((ad for ad in ads if ad.click_us is not None), key=lambda ad: ad.click_us)

    def count_ignored_streak(ads):
        return next((index for index, ad in enumerate(reversed(ads)) if ad.click_us is not None), len(ads))

    def compute_seconds_since_click(ads):
        return (now_us - list_clicked(ads)[-1].click_us) / 1e6 if list_clicked(ads) else nan

    if has_dwell:
        ended_dwells = [(ad.click_us + ad.dwell_us, ad.dwell_us) for ad in list_clicked(session) if ad.dwell_us >= 0]
        dwells = [dwell for end, dwell in sorted(ended_dwells, key=lambda pair: pair[0]) if end < now_us]
    else:
        dwells = [min(time for time in times if time > ad.click_us) - ad.click_us for ad in list_clicked(session)]
    types = [ad.ad_type for ad in list_clicked(session)]
    weights = [0.9**age for age in range(len(history))][::-1]
    recent_clicks = sum(weight for weight, ad in zip(weights, history, strict=True) if ad.click_us is not None)
    return {
        "session_ignored": len(session) - len(list_clicked(session)),
        "session_shown": len(session),
        "session_clicks": len(list_clicked(session)),
        "ignored_in_a_row": count_ignored_streak(session),
        "seconds_since_click": compute_seconds_since_click(session),
        "last_dwell_seconds": dwells[-1] / 1e6 if dwells else nan,
        "type_clicks": types[-4:].count(ad_type) if ad_type else 0,
        "types_clicked": sum(
            bool(clicked_type) and clicked_type not in types[max(index - 4, 0) : index]
            for index, clicked_type in enumerate(types)
        ),
        "user_shown": len(history),
        "user_clicks": len(list_clicked(history)),
        "user_click_rate": len(list_clicked(history)) / (len(history) + 1) if history else nan,
        "user_recent_click_rate": recent_clicks / (sum(weights) + 1) if history else nan,
        "user_ignored_in_a_row": count_ignored_streak(history),
        "user_seconds_since_click": compute_seconds_since_click(history),
        "user_seconds_since_shown": (now_us - history[-1].time_us) / 1e6 if history else nan,
    }


@dataclass
class NaiveFault:
    """One fault with rate 1, active from `start_us` (inclusive) to `end_us` (exclusive)."""

    kind: str = ""
    start_us: int = 0
    end_us: int = 0
    size: int = 0  # the delay, the offset or the capacity

    def is_active(self, time_us, *kinds):
        return self.kind in kinds and self.start_us <= time_us < self.end_us


class NaiveSimulator:
    """Simulates one learning arm. Its retrains must not exceed `train_rows`, as it does not sample."""

    def __init__(self, batch, spec, has_dwell, fault=None):
        self.batch, self.spec, self.has_dwell, self.fault = batch, spec, has_dwell, fault or NaiveFault()
        width = FEEDBACK_WIDTH[spec.warmup.feedback]
        model = create_model(spec.warmup, FeatureLayout(("user_id", "ad"), ("quantity", *FEEDBACK_FEATURES[:width])))
        missing_values = np.full((len(batch), len(FEEDBACK_FEATURES)), nan)
        self.values = np.column_stack([batch.numeric, missing_values]).astype(np.float32)
        self.score, self.shown = np.zeros(len(batch)), np.ones(len(batch), bool)
        self.scored = batch.time_us > spec.warmup.end_us
        self.pacer = Pacer(spec.delivery.keep, spec.delivery.explore) if spec.delivery else None
        self.users, self.decided, self.waiting = {}, [], set()
        self.joined = self.late = self.lost = self.peak_size = 0
        self.env = simpy.Environment()
        self.trainer = NaiveTrainer(self, model)
        for row in range(len(batch)):
            self.env.process(self.run_impression(row))
        if self.pacer:
            self.env.process(self.run_pacer())
        self.env.run(until=PHASES * int(batch.time_us[-1] + spec.learning.window_us + 1))

    @property
    def now_us(self):
        return self.env.now // PHASES

    def wait_until(self, time_us, phase):
        return self.env.timeout(PHASES * int(time_us) + phase - self.env.now)

    def draw_uniform(self, purpose, row):
        return draw_uniform(self.spec.warmup.seed, purpose, self.batch.key[row : row + 1])

    def predict(self, model, rows):
        return model.predict(Features(self.batch.ids, self.values), np.array(rows, np.int64))

    def run_impression(self, row):
        batch = self.batch
        ad = Ad(int(batch.time_us[row]), int(batch.ad_type[row]), int(batch.dwell_us[row]))
        yield self.wait_until(ad.time_us, IMPRESSION)
        if batch.user[row]:
            past = self.users.setdefault(batch.user[row], [])
            feature_values = compute_features(
                past, ad.time_us, ad.ad_type, self.spec.warmup.session_gap_us, self.has_dwell
            )
            self.values[row, 1:] = [feature_values[name] for name in FEEDBACK_FEATURES]
            past.append(ad)
        if self.scored[row]:
            self.score[row] = self.predict(self.trainer.model, [row])[0]
            self.shown[row] = self.decide_show(row)
        ad.shown = self.shown[row]
        if not ad.shown:
            return
        self.trainer.offline.append(row)
        if batch.clicked[row]:
            self.env.process(self.run_click(row, ad))
        learning = self.spec.learning
        if self.scored[row] or (learning.emit_on_click and ad.time_us + learning.window_us > self.spec.warmup.end_us):
            yield from self.run_join(row, ad.time_us)

    def compute_rank(self, row, score):
        feature_values = dict(zip(FEEDBACK_FEATURES, self.values[row, 1:, None].astype(float), strict=True))
        wave = SimpleNamespace(score=np.array([score]), value=np.ones(1), **feature_values)
        priority = PRIORITIES[self.spec.delivery.policy.name]().priority(wave)
        return Pacer.compute_ranks(priority, (self.draw_uniform("tie", row) * 2**TIE_BITS).astype(np.int64))[0]

    def decide_show(self, row):
        if not self.pacer:
            return True
        rank = self.compute_rank(row, self.score[row])
        shown = rank >= self.pacer.threshold or self.draw_uniform("explore", row)[0] < self.spec.delivery.explore
        self.decided.append((rank, shown))
        return shown

    def run_pacer(self):
        yield self.wait_until(self.spec.warmup.end_us, PHASES - 1)
        warmup_rows = np.flatnonzero(~self.scored)
        self.pacer.prime(
            np.array(
                list(map(self.compute_rank, warmup_rows, self.predict(self.trainer.model, warmup_rows), strict=True))
            )
        )
        for time_us in np.unique(self.batch.time_us[self.scored]):
            yield self.wait_until(time_us, PACE)
            self.pacer.record(*map(np.array, zip(*self.decided, strict=True)))
            self.decided = []

    def run_click(self, row, ad):
        yield self.wait_until(ad.time_us + self.batch.delay_us[row], CLICK)
        ad.click_us = self.now_us

    def run_join(self, row, time_us):
        """The SimPy process of one impression in the joiner."""
        fault, learning, scored = self.fault, self.spec.learning, self.scored[row]
        clicked, close_us = bool(self.batch.clicked[row]), time_us + learning.window_us
        is_full = fault.is_active(time_us, "overflow") and len(self.waiting) >= fault.size
        if is_full or fault.is_active(time_us, "impression-outage", "crash"):
            self.lost += clicked
            return
        if scored:
            self.waiting.add(row)
        self.peak_size = max(self.peak_size, len(self.waiting))

        click_us = time_us + int(self.batch.delay_us[row])
        arrival_us = click_us + fault.size * fault.is_active(click_us, "click-lag")
        timestamp_us = click_us + fault.size * fault.is_active(click_us, "clock-skew")
        received = (
            clicked and timestamp_us >= time_us and not fault.is_active(click_us, "click-outage", "click-loss", "crash")
        )
        crashes = fault.kind == "crash" and time_us < fault.start_us <= close_us
        joins = received and max(arrival_us, timestamp_us) <= close_us
        if crashes:
            joins = joins and learning.emit_on_click and arrival_us < fault.start_us
        late = received and not joins and not crashes
        false_click = fault.is_active(time_us, "click-flood")
        label = joins or false_click
        wrong = label != (clicked and click_us <= close_us)
        if scored:
            self.joined += joins
            self.late += late
            self.lost += clicked and not (joins or late)

        if label and learning.emit_on_click:
            yield self.wait_until(time_us if false_click else arrival_us, CLICK)
            self.waiting.discard(row)
            self.trainer.receive_label(row, True)
        yield self.wait_until(fault.start_us if crashes else close_us, CLOSE)
        self.waiting.discard(row)
        if crashes:
            return
        if scored:
            self.trainer.unchecked.append((self.env.now, row, label, wrong))
        if not (label and learning.emit_on_click):
            self.trainer.receive_label(row, label)
        if late and not false_click and learning.late_clicks == "resend":
            yield self.wait_until(max(arrival_us, close_us + 1), CLICK)
            self.trainer.receive_label(row, True)
