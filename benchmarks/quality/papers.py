"""Runs the scenarios of examples/papers/, with equal tuning where models are compared.

Usage: python -m benchmarks.quality.papers [LOG]   Without a log it generates one.
"""

import sys
from itertools import product
from pathlib import Path

from benchmarks.quality.study import Study, format_metrics
from replay import Scenario
from replay.metrics.arms import compute_arm_metrics
from replay.scenario import read_config
from simulator.models.optimizers import get_optimizer

SCENARIOS = Path(__file__).parents[2] / "examples" / "papers"
# Multipliers of each optimizer's default rate. He et al. tuned for hundreds of leaves per row; a few ids need more.
RATE_FACTORS = {"adaptive": (0.5, 1, 4), "bopr": (1, 3, 8), "per-coordinate": (1, 4, 10), "ftrl": (1, 4, 10)}


def list_candidates(scenario: Scenario) -> list[Scenario]:
    if scenario.model == "gbdt":
        return [scenario.having(trees=trees) for trees in (32, 128, 300)]
    if scenario.model == "pca-lr":
        return [scenario.having(learning_rate=rate) for rate in (0.03, 0.1, 0.4)]
    rate, factors = get_optimizer(scenario.optimizer).DEFAULT_RATE, RATE_FACTORS.get(scenario.optimizer, (1, 15, 100))
    return [scenario.having(learning_rate=round(rate * factor, 6)) for factor in factors]


def print_report(study: Study, path: Path) -> None:
    settings = read_config(path)
    vary, baseline = settings.pop("vary"), None
    print(f"\n{path.stem}, {study.name}\n| run | chosen | NE | AUC | NE against the first |")
    for values in product(*vary.values()):
        scenario = Scenario(**settings).having(**dict(zip(vary, values, strict=True)))
        is_tuned = bool({"model", "optimizer"} & set(vary))
        best = {
            arm: study.select_best(list_candidates(scenario) if is_tuned else [scenario], arm) for arm in scenario.arms
        }
        arm_aggregates = [study.evaluate(chosen, arm) for arm, chosen in best.items()]
        baseline = arm_aggregates[0] if baseline is None or len(arm_aggregates) > 1 else baseline
        for (arm, chosen), aggregates in zip(best.items(), arm_aggregates, strict=True):
            setting = (chosen.learning_rate or f"{chosen.trees} trees") if is_tuned else ""
            label = " ".join(map(str, [*values, arm]))
            print(f"| {label} | {setting} | {format_metrics(aggregates, baseline)} |", flush=True)
        if len(arm_aggregates) > 1:
            online, feedback = (compute_arm_metrics([aggregates]) for aggregates in arm_aggregates)
            print(f"  feedback adds {feedback.auc / online.auc - 1:+.2%} AUC, {feedback.rig / online.rig - 1:+.1%} RIG")


if __name__ == "__main__":
    study = Study(sys.argv[1] if sys.argv[1:] else None)
    for path in sorted(SCENARIOS.glob("*.toml")):
        print_report(study, path)
