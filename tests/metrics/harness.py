"""Synthetic scored rows, generated without the engine so that the metrics are tested in isolation."""

from dataclasses import dataclass, replace

import numpy as np

from replay.metrics.recorder import MetricsRecorder
from simulator.durations import DAY, HOUR
from simulator.events import Batch, Schema, ServingResult
from simulator.policy_specs import PrioritySpec
from simulator.sessions import SessionTracker
from simulator.specs import ArmSpec, DeliverySpec, MetricsSpec, WarmupSpec


@dataclass
class SyntheticRows:
    batch: Batch
    probability: np.ndarray
    random: np.random.Generator

    @classmethod
    def generate(cls, row_count=20_000, user_count=2000, log_odds=-2.5, seed=0):
        random = np.random.default_rng(seed)
        user = random.integers(1, user_count + 1, row_count).astype(np.int32)
        random_effect = 0.7 * random.standard_normal(user_count + 1)[user] + 0.7 * random.standard_normal(row_count)
        probability = 1 / (1 + np.exp(-log_odds - random_effect))
        hashes, zeros = random.integers(0, 2**64, user_count + 1, np.uint64), np.zeros(row_count, np.int64)
        batch = Batch(
            row=np.arange(row_count),
            time_us=np.sort(random.integers(DAY, 3 * DAY, row_count)),
            key=zeros.astype(np.uint64),
            user=user,
            cluster=hashes[user],
            clicked=random.random(row_count) < probability,
            delay_us=zeros,
            ad_type=zeros.astype(np.uint64),
            dwell_us=zeros,
            value=random.lognormal(0, 0.5, row_count),
            ids=np.zeros((row_count, 0), np.int32),
            numeric=np.zeros((row_count, 0), np.float32),
        )
        return cls(batch, probability, random)

    def draw_scores(self, noise):
        odds = self.probability / (1 - self.probability) * self.random.lognormal(0, noise, len(self.batch))
        return odds / (1 + odds)

    def serve(self, score, keep=1.0):
        quantile = (np.argsort(np.argsort(-score)) + 0.5) / len(score)
        return ServingResult(score, quantile < keep, self.batch.clicked, (abs(quantile - keep) < 0.05) & (keep < 1))

    def aggregate_arm(self, served, **options):
        return self.aggregate_arms([served], **options)[0]

    def aggregate_arms(self, arms, batch_starts=(), pricing="cpc", has_value=True, by=(), warmup_rows=0, gap_us=HOUR):
        """Record all `arms` in one pass. The first `warmup_rows` rows are the warm-up."""
        end_us = int(self.batch.time_us[warmup_rows - 1]) if warmup_rows else DAY - 1
        warmup, metrics = WarmupSpec(0, end_us, gap_us, None, (), None, None, 0), MetricsSpec(by, False, gap_us)
        specs = [
            ArmSpec(warmup, None, DeliverySpec(PrioritySpec(str(index))), pricing, metrics)
            for index in range(len(arms))
        ]
        schema = Schema((), (), has_value=has_value)
        recorder = MetricsRecorder(specs, schema, None, 3 * DAY, users_react=False, read_batches=lambda: [self.batch])
        log = replace(self.batch, session=SessionTracker([gap_us]).assign_sessions(self.batch)[gap_us])
        if warmup_rows:
            recorder.add_warmup_batch(log[:warmup_rows])
        for rows in map(slice, [warmup_rows, *batch_starts], [*batch_starts, None], strict=True):
            if len(batch := log[rows]):
                served = (ServingResult(*(column[rows] for column in arm)) for arm in arms)
                recorder.add_batch(batch, dict(zip(specs, served, strict=True)))
        return list(recorder.compute_aggregates().values())

    def count_ignored(self, shown, clicked, gap_us=HOUR):
        """Naive reference: return each row's count of ads ignored earlier in its session."""
        counts, sessions = [], {}
        for row, (user, now_us) in enumerate(zip(self.batch.user.tolist(), self.batch.time_us.tolist(), strict=True)):
            earlier = sessions.get(user, [])
            if earlier and now_us - self.batch.time_us[earlier[-1]] > gap_us:
                earlier = []
            shown_before = [ad for ad in earlier if shown[ad] and self.batch.time_us[ad] < now_us]
            counts.append(
                sum(
                    not (clicked[ad] and self.batch.time_us[ad] + self.batch.delay_us[ad] < now_us)
                    for ad in shown_before
                )
            )
            sessions[user] = [*earlier, row]
        return np.array(counts)
