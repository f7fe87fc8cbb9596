"""Generates the ads, their click odds without fatigue, and the random draws that all arms share."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulator.delays import ClickDelay
from simulator.durations import DAY, SECOND, parse_duration
from simulator.events import FloatArray, IntArray
from simulator.users.reactions import ADVERTISER_COUNT, ClickModel, InterruptionModel, Offers
from simulator.users.traffic import SITE_COUNT, Arrivals, Population, compute_daily_cycle, draw_zipf, make_distinct
from simulator.users.world import World

START_US = 1_767_571_200 * SECOND  # Monday 5 January 2026
AD_TYPES = ("banner", "native", "video", "carousel", "text", "interstitial")

_LIVE_ADS, _ADS, _PLACEMENTS, _DEVICES, _AGES, _REGIONS = 200, 1 << 14, 5, 4, 6, 30
_CONTEXT_CARDINALITIES = (12, 3, 2000, 60, 20_000, 300)  # of the `context_*` columns, cyclically
_MAX_DELAY_US = 30 * DAY
_PILOT_ROWS = 50_000


@dataclass(frozen=True)
class MarketChunk:
    offers: Offers
    value: FloatArray
    features: dict[str, NDArray[Any]]

    def __getitem__(self, rows: IntArray) -> MarketChunk:
        features = {name: values[rows] for name, values in self.features.items()}
        return MarketChunk(self.offers[rows], self.value[rows], features)

    def __add__(self, other: MarketChunk) -> MarketChunk:
        features = {name: np.concatenate([values, other.features[name]]) for name, values in self.features.items()}
        offers = Offers.concat([self.offers, other.offers])
        return MarketChunk(offers, np.concatenate([self.value, other.value]), features)


class Market:
    """One synthetic world, generated from `seed` independently of any policy."""

    def __init__(self, world: World, row_count: int, seed: int) -> None:
        self.world, self._row_count, self._seed = world, row_count, seed
        self.user_count = world.users or max(1, row_count // 25)
        rng = self._create_rng("users")
        self._population = Population(world, self.user_count, rng)
        self._device, self._age, self._region = (
            draw_zipf(rng, cardinality, self.user_count).astype(np.int8) for cardinality in (_DEVICES, _AGES, _REGIONS)
        )
        rng = self._create_rng("ads")
        self._lifetime_us = parse_duration(world.ad_lifetime) * rng.lognormal(0, 0.5, _LIVE_ADS)
        self._age_at_start = rng.random(_LIVE_ADS)
        self._ad_type = draw_zipf(rng, len(AD_TYPES), _ADS)
        self._advertiser = draw_zipf(rng, ADVERTISER_COUNT, _ADS)
        self._price = np.maximum(rng.lognormal(np.log(0.5), 0.6, _ADS).round(2), 0.01)
        self._effects: dict[str, FloatArray] = {}
        pilot = Arrivals.concat(list(self._population.iter_arrivals(_PILOT_ROWS, self._create_rng("pilot visits"))))
        self._pilot = self._create_chunk(pilot, "pilot").offers
        self._scale = self._calibrate_scale()

    def iter_chunks(self) -> Iterator[MarketChunk]:
        """Yield the opportunities that occur when every ad is shown, in time order."""
        if self.world.click_ends_session or parse_duration(self.world.click_pause):
            return self._iter_interrupted()
        return self._iter_offered(self._population.iter_arrivals(self._row_count, self._create_rng("visits")))

    def _iter_interrupted(self) -> Iterator[MarketChunk]:
        """Clicks delay some offers into the next chunk and cancel others, so more rows are generated than needed."""
        rng, pilot = self._create_rng("interruptions"), replace(self._pilot, odds=self._pilot.odds * self._scale)
        kept_share = np.mean(InterruptionModel(self.world, self.user_count).simulate_times(pilot, rng) >= 0)
        model, remaining, latest_us, pending = InterruptionModel(self.world, self.user_count), self._row_count, -1, None
        for chunk in self._iter_offered(self._repeat_arrivals(round(self._row_count / kept_share))):
            horizon_us = chunk.offers.time_us[-1]
            chunk.offers.time_us[:] = model.simulate_times(chunk.offers, rng)
            merged = pending + chunk if pending else chunk
            order = np.argsort(merged.offers.time_us, kind="stable")
            first, last = merged.offers.time_us[order].searchsorted([-1, horizon_us], "right")
            ready, pending = merged[order[first:last][:remaining]], merged[order[last:]]
            if len(ready.offers):
                ready.offers.time_us[:] = make_distinct(ready.offers.time_us, latest_us)
                remaining, latest_us = remaining - len(ready.offers), ready.offers.time_us[-1]
                yield ready
            if not remaining:
                return

    def _repeat_arrivals(self, row_count: int) -> Iterator[Arrivals]:
        """Yield consecutive periods of `world.days`, each with `row_count` rows, indefinitely."""
        rng, end_us = self._create_rng("visits"), 0
        while True:
            start_us = end_us
            for arrivals in self._population.iter_arrivals(row_count, rng):
                elapsed_us = start_us + arrivals.elapsed_us
                end_us = elapsed_us[-1] + 1
                yield replace(arrivals, elapsed_us=elapsed_us, session_start_us=start_us + arrivals.session_start_us)

    def _iter_offered(self, chunks: Iterator[Arrivals]) -> Iterator[MarketChunk]:
        change_us = START_US + parse_duration(self.world.ctr_change_at)
        for index, arrivals in enumerate(chunks):
            chunk = self._create_chunk(arrivals, f"slice {index}")
            chunk.offers.odds[:] *= self._scale
            chunk.offers.ctr_factor[chunk.offers.time_us >= change_us] = self.world.ctr_change
            yield chunk

    def _calibrate_scale(self) -> float:
        """Return the odds factor that gives `world.ctr` on the pilot log. Fatigue and bursts allow no closed form."""
        target_odds = self.world.ctr / (1 - self.world.ctr)
        scale = target_odds / self._pilot.odds.mean()
        for _ in range(5):
            offers = replace(self._pilot, odds=self._pilot.odds * scale)
            ctr = ClickModel(self.world, self.user_count).simulate_all_shown(offers).mean()
            scale *= target_odds / (ctr / (1 - ctr))
        return float(scale)

    def _create_chunk(self, arrivals: Arrivals, name: str) -> MarketChunk:
        world, count, rng = self.world, len(arrivals), self._create_rng(name)
        slot = draw_zipf(rng, _LIVE_ADS, count)
        generation = (arrivals.elapsed_us / self._lifetime_us[slot] + self._age_at_start[slot]).astype(int)
        ad_id = slot + _LIVE_ADS * generation
        ad = ad_id % _ADS
        ad_type, advertiser = self._ad_type[ad], self._advertiser[ad]
        placement = draw_zipf(rng, _PLACEMENTS, count)
        device, age, region = self._device[arrivals.user], self._age[arrivals.user], self._region[arrivals.user]
        log_odds = (
            self._population.user_effect[arrivals.user]
            + world.session_spread * arrivals.session_effect
            + 0.2 * world.daily_rhythm * compute_daily_cycle(arrivals.elapsed_us)
            - 0.2 * placement
            + 0.4 * self._get_effects("ad", _ADS)[ad]
            + 0.2 * self._get_effects("advertiser", ADVERTISER_COUNT)[advertiser]
            + 0.4 * self._get_effects("site", SITE_COUNT)[arrivals.site]
            + 0.1 * self._get_effects("region", _REGIONS)[region]
            + 0.3 * self._get_effects("device and placement", _DEVICES, _PLACEMENTS)[device, placement]
            + 0.3 * self._get_effects("device and ad type", _DEVICES, len(AD_TYPES))[device, ad_type]
            + 0.3 * self._get_effects("age and advertiser", _AGES, ADVERTISER_COUNT)[age, advertiser]
            + world.drift * self._compute_drift("ad", _ADS, ad, arrivals.elapsed_us)
            + world.drift * self._compute_drift("site", SITE_COUNT, arrivals.site, arrivals.elapsed_us)
        )
        delay = ClickDelay.parse(world.click_delay)
        delay_effect = world.delay_spread * self._get_effects("delay", _DEVICES, _PLACEMENTS)[device, placement]
        factor = np.exp(np.minimum(delay_effect + delay.sigma * rng.standard_normal(count), 50))
        delay_us = np.minimum(delay.median_us * factor, _MAX_DELAY_US).astype(np.int64)
        dwell_us = np.ceil(rng.lognormal(np.log(200), 1.1, count)).astype(np.int64) * (SECOND // 10)
        click_draw = rng.random(count)

        named = {"ad_id": ad_id, "site": arrivals.site, "placement": placement, "device": device}
        named |= {"advertiser": advertiser, "age_group": age, "region": region}
        features: dict[str, NDArray[Any]] = dict(list(named.items())[: world.features])
        for index in range(world.features - len(named)):
            column, cardinality = f"context_{index + 1}", _CONTEXT_CARDINALITIES[index % len(_CONTEXT_CARDINALITIES)]
            features[column] = draw_zipf(rng, cardinality, count).astype(np.int32)
            log_odds += (0.25 / (index + 1) * self._get_effects(column, cardinality))[features[column]]
        for index in range(world.quantities):
            quantity = features[f"quantity_{index + 1}"] = rng.random(count).round(2)
            log_odds += np.sin(4 * quantity + index) * (0.4 / (index + 1))

        offers = Offers(
            time_us=START_US + arrivals.elapsed_us,
            session_start_us=START_US + arrivals.session_start_us,
            user=arrivals.user,
            ad_type=ad_type,
            advertiser=advertiser,
            odds=np.exp(log_odds),
            ctr_factor=np.ones(count),
            click_draw=click_draw,
            delay_us=delay_us,
            dwell_us=dwell_us,
        )
        return MarketChunk(offers, self._price[ad], features)

    def _compute_drift(self, name: str, cardinality: int, ids: IntArray, elapsed_us: IntArray) -> FloatArray:
        """Return a sinusoid of variance 1 for each id, with its own phase and a period of about a week."""
        log_speed, phase = self._get_effects(f"{name} drift", 2, cardinality)
        frequency = np.exp(0.6 * log_speed) * 2 * np.pi / (7 * DAY)
        return np.sqrt(2) * np.cos(elapsed_us * frequency[ids] + 10 * phase[ids])

    def _get_effects(self, name: str, *shape: int) -> FloatArray:
        if name not in self._effects:
            self._effects[name] = self._create_rng(name).standard_normal(shape)
        return self._effects[name]

    def _create_rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(list(f"{self._seed}:{purpose}".encode()))
