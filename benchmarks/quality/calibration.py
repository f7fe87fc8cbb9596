"""Calibration of every model under down-sampling, with a window that covers the delays.

Usage: python -m benchmarks.quality.calibration
"""

from replay import Scenario, read_log, run
from replay.experiments.generate import generate_table
from replay.scenario import MODELS

SAMPLING_SETTINGS = [{}, {"negative_rate": 0.1}, {"negative_rate": 0.025}, {"sample_rate": 0.1}, {"sample_rate": 0.025}]

if __name__ == "__main__":
    # No drift and no new ads: both would miscalibrate a frozen model.
    log = read_log(generate_table(600_000, 1, ctr=0.1, days=4, drift=0, ad_lifetime="1000d"))
    base = Scenario(arms="static,online,feedback", keep=1, warmup="1d", window="3h", publish_every="10m")
    print(f"| static, online, feedback | {' | '.join(map(str, SAMPLING_SETTINGS))} |")
    for model in MODELS:
        runs = (run(log, base.having(model=model, **sampling)).arms["calibration"] for sampling in SAMPLING_SETTINGS)
        print(f"| {model} | {' | '.join(', '.join(map('{:.3f}'.format, arms)) for arms in runs)} |", flush=True)
