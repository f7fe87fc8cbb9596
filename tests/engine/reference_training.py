"""The naive simulator's trainer, guard and offline log: plain lists, and no tick is ever skipped."""

from math import exp, log

import numpy as np

from simulator.durations import DAY, HOUR, MINUTE
from simulator.models.contract import Examples, Features, Sample, TrainingSet, compute_label_probabilities

IMPRESSION, PACE, CLICK, CLOSE, GUARD, RETRAIN, GO_LIVE, PUBLISH, PHASES = range(9)
CUSUM_THRESHOLDS = {0.1: 18, 0.5: 17, 2.0: 30}  # each CUSUM's ratio of clicks to expected clicks, and its threshold


class NaiveTrainer:
    def __init__(self, simulator, model):
        self.simulator, self.batch, self.spec, self.model = simulator, simulator.batch, simulator.spec.learning, model
        self.origin_us = simulator.spec.warmup.end_us + 1
        self.lag_us = self.spec.offline_lag_us
        self.offline, self.matured = [], set()  # the rows shown, and those that no build will read again
        self.unpublished, self.published, self.unchecked = [], [], []  # (when, row, label, ...)
        self.learned, self.trips, self.retrains_us = [], [], []
        self.discarded = self.publishes = 0
        self.learned_us, self.bias_due_us, self.guard = self.origin_us - 1, 0, None
        simulator.env.process(self.warm_up())

    def run_periodically(self, every_us, phase, action):
        time_us = self.origin_us
        while True:
            time_us += every_us
            yield self.simulator.wait_until(time_us, phase)
            action()

    def warm_up(self):
        simulator, spec = self.simulator, self.spec
        yield simulator.wait_until(self.origin_us - 1, RETRAIN)
        clicks, level = 0, 1.0
        if training := self.build_training_set(simulator.now_us, 0, DAY):
            self.model, sample = self.model.retrain(training, self.model), training.sample
            clicks = np.count_nonzero(sample.labels)
            assert clicks <= 200
            scores = self.model.predict(sample, np.arange(len(sample)))
            level = clicks / compute_label_probabilities(scores, sample.label_bias).sum()
        self.offline_model, self.model = self.model, self.model.copy()
        if spec.guard != "off":
            coverage = self.compute_coverage([spec.window_us], simulator.now_us)[0]
            self.guard = NaiveGuard(self, coverage * level, coverage * clicks)
            simulator.env.process(self.run_periodically(MINUTE, GUARD, self.guard.check_labels))
        if spec.publish_every_us:
            simulator.env.process(self.run_periodically(spec.publish_every_us, PUBLISH, self.publish))
        if spec.retrain_every_us:
            simulator.env.process(self.run_periodically(spec.retrain_every_us, RETRAIN, self.retrain))

    def has_click_arrived(self, row, now_us):
        return self.batch.clicked[row] and self.batch.time_us[row] + self.batch.delay_us[row] <= now_us

    def compute_coverage(self, ages_us, now_us):
        delays = np.sort([self.batch.delay_us[row] for row in self.offline if self.has_click_arrived(row, now_us)])
        if not len(delays):
            return np.ones(len(ages_us))
        span_us = now_us + 1 - self.batch.time_us[0]
        sums = np.cumsum([0, *(1 / np.maximum((span_us - delays) / span_us, 0.1))])
        return np.array([sums[np.count_nonzero(delays <= age_us)] / sums[-1] for age_us in ages_us])

    def get_negative_rate(self, row):
        return self.spec.negative_rate if self.simulator.scored[row] else 1

    def is_sampled(self, row, label):
        draw = self.simulator.draw_uniform
        return draw("sample", row)[0] < self.spec.sample_rate and (
            label or draw("negatives", row)[0] < self.spec.negative_rate
        )

    def build_training_set(self, now_us, age_us, recent_us=0):
        """Return the training set from the offline log as of `now_us`."""
        time_us = self.batch.time_us
        rows = [row for row in self.offline if row not in self.matured and time_us[row] <= now_us - age_us]
        maturity = dict(zip(rows, self.compute_coverage(now_us - time_us[rows], now_us), strict=True))
        self.matured |= {row for row in rows if maturity[row] >= 0.995}
        rows = [
            row
            for row in rows
            if not self.simulator.scored[row] or self.is_sampled(row, self.has_click_arrived(row, now_us))
        ]
        rows = [row for row in rows if maturity[row]]
        if not rows:
            return None
        labels = np.array([self.has_click_arrived(row, now_us) for row in rows])
        bias = np.array([[maturity[row] / self.get_negative_rate(row), maturity[row]] for row in rows])
        sample = Sample(self.batch.ids[rows], self.simulator.values[rows], labels, bias)
        return TrainingSet(sample, len(self.matured.intersection(rows)), 0, False)

    def receive_label(self, row, label):
        if not self.is_sampled(row, label) or self.simulator.now_us < self.origin_us:
            return
        if self.guard and self.guard.tripped:
            self.discarded += 1
            return
        self.unpublished.append((self.simulator.env.now, row, label))
        if self.spec.publish_every_us == 0:
            self.simulator.env.process(self.publish_now())

    def publish_now(self):
        yield self.simulator.wait_until(self.simulator.now_us, PUBLISH)
        self.publish()

    def publish(self):
        if self.unpublished:
            self.train(sorted(self.unpublished))
            self.published += sorted(self.unpublished)
            self.unpublished, self.learned_us = [], self.simulator.now_us
            self.publishes += 1

    def train(self, labels):
        spec, now_us = self.spec, self.simulator.now_us
        if now_us >= self.bias_due_us:
            self.bias_due_us = now_us + min((now_us - self.origin_us) // 10, HOUR)
            known_us = max(now_us - self.lag_us, self.origin_us - 1)
            coverage = 1 if spec.late_clicks == "drop" else self.compute_coverage([spec.window_us], known_us)[0]
            self.bias = np.array([[(coverage if spec.late_clicks == "rescale" else 1) / spec.negative_rate, coverage]])
        for _, row, label in labels:
            features = Features(self.batch.ids, self.simulator.values)
            self.model.learn(Examples(features, np.array([row]), np.array([label]), self.bias))
            self.learned.append((int(self.batch.ids[row, 1]), label))

    def retrain(self):
        cutoff_us = self.simulator.now_us - self.lag_us
        if cutoff_us < self.origin_us or self.simulator.now_us > self.batch.time_us[-1]:
            return
        if training := self.build_training_set(cutoff_us, self.spec.window_us):
            self.offline_model = self.offline_model.retrain(training, self.model)
            self.simulator.env.process(self.go_live(self.offline_model, cutoff_us))

    def go_live(self, offline_model, cutoff_us):
        yield self.simulator.wait_until(self.simulator.now_us + self.spec.retrain_takes_us, GO_LIVE)
        self.model = offline_model.copy()
        if recent_labels := [label for label in self.published if label[0] // PHASES > cutoff_us]:
            self.train(recent_labels)
        self.unpublished = [label for label in self.unpublished if label[0] // PHASES > cutoff_us]
        self.learned_us = max(self.learned_us, cutoff_us)
        self.retrains_us.append(self.simulator.now_us)
        if self.guard:
            self.guard.candidate = offline_model, cutoff_us
            self.guard.promote_candidate()

    def roll_back(self, model, learned_us):
        self.discarded += len(self.unpublished) * bool(
            self.spec.publish_every_us is not None or self.spec.retrain_every_us
        )
        self.model, self.learned_us, self.unpublished = model.copy(), learned_us, []
        self.published = [label for label in self.published if label[0] // PHASES <= learned_us]


class NaiveGuard:
    """The CUSUM guard, for logs whose CTR is so high that it scores every label."""

    def __init__(self, trainer, level, clicks):
        self.trainer, self.simulator = trainer, trainer.simulator
        self.clicks = min(clicks, 30)
        self.scores = self.clicks / level if level else 0
        self.trusted = self.candidate = trainer.offline_model, trainer.learned_us
        self.promote_us, self.audit_us = trainer.origin_us + 30 * MINUTE, None
        self.rows = []  # every checked row
        self.evidence = []  # (time, label, expected) of the labels that no audit has cleared
        self.period, self.unaudited = [], []  # [score, true label, wrong] of each label; (end, agreed, period)
        self.tripped = self.is_suspect = False
        self.agreement = 0

    def compute_level(self):
        return self.clicks / self.scores if self.clicks else 0

    def compute_cusums(self):
        """Return the peak CUSUM of the latest check as a fraction of its threshold, and the highest final CUSUM."""
        highest, last = 0, []
        for ratio, threshold in CUSUM_THRESHOLDS.items():
            value = 0
            for when_us, label, expected in self.evidence:
                value = max(0, value + label * log(ratio) - (ratio - 1) * expected)
                highest = max(highest, value / threshold * (when_us == self.simulator.now_us))
            last.append(value)
        return highest, max(last)

    def check_labels(self):
        trainer, now_us = self.trainer, self.simulator.now_us
        labels, trainer.unchecked = sorted(trainer.unchecked), []
        if not labels:
            return
        for _, row, label, wrong in labels:
            score = self.simulator.predict(self.trusted[0], [row])[0]
            self.rows.append(row)
            self.period.append([score, label != wrong, wrong])
            self.agreement = 0 if wrong else self.agreement + label + self.compute_level() * score / 8
            if self.clicks >= 15 and not self.tripped:
                self.evidence.append((now_us, label, self.compute_level() * score))
        if self.compute_cusums()[0] > 1:
            trainer.trips.append([now_us, None])
            self.tripped, self.evidence, self.agreement, self.audit_us = True, [], 0, now_us + 10 * MINUTE
            self.candidate = self.trusted
            trainer.roll_back(*self.trusted)
            return
        if self.audit_us is None or now_us >= self.audit_us:
            if self.audit_us:
                self.unaudited.append((now_us, self.agreement, self.period))
                self.period = []
            self.audit_us = now_us + 10 * MINUTE
            while self.unaudited and self.unaudited[0][0] <= now_us - trainer.lag_us:
                self.audit_period(*self.unaudited.pop(0))
        if now_us >= self.promote_us and not self.tripped and self.compute_cusums()[1] < 3:
            self.promote_candidate()

    def audit_period(self, end_us, agreement, period):
        scores, clicks, wrong = map(sum, zip(*period, strict=True))
        decay = exp(-self.compute_level() * scores / 200) if self.clicks > 30 else 1
        self.clicks, self.scores = decay * self.clicks + clicks, decay * self.scores + scores
        if self.tripped and agreement >= 25 and end_us > self.trainer.trips[-1][0]:
            self.trainer.trips[-1][1], self.tripped = self.simulator.now_us, False
        if not (self.is_suspect or wrong):
            self.evidence = [entry for entry in self.evidence if entry[0] > end_us]
        else:
            self.is_suspect = agreement < 25

    def promote_candidate(self):
        spec = self.trainer.spec
        if self.rows:
            new, old = (
                self.simulator.predict(model, self.rows[-512:]).sum() for model, _ in (self.candidate, self.trusted)
            )
            self.scores *= new / old
            for period in [self.period, *(period for _, _, period in self.unaudited)]:
                for label in period:
                    label[0] *= new / old
        self.trusted = self.candidate
        if self.candidate[1] < self.trainer.learned_us:
            self.candidate = self.trainer.model.copy(), self.trainer.learned_us
        self.promote_us = self.simulator.now_us + 30 * MINUTE + spec.window_us * spec.emit_on_click
