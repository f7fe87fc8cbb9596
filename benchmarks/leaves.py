"""Times leaf lookup by bit masks against LightGBM's pred_leaf, with one thread each.

Usage: python -m benchmarks.leaves
"""

from timeit import repeat

import numpy as np

from replay import read_log
from replay.experiments.generate import generate_table
from replay.runner.source import ReplaySource
from simulator.models.contract import FeatureLayout
from simulator.models.extractors.contract import FittingRows
from simulator.models.extractors.forest import Forest, train_booster
from simulator.specs import Hyperparameters


def measure_leaf_lookup(tree_count: int, rows: FittingRows, layout: FeatureLayout) -> str:
    spec = Hyperparameters("adaptive", None, tree_count, 12, len(rows))
    forest = Forest(spec, layout, rows)
    inputs = (rows, np.arange(len(rows)), rows.logits)
    bins = forest.binner.transform(*inputs)
    booster, matrix = train_booster(bins, len(layout.categories), rows, spec), bins.astype(np.float32)
    jobs = (lambda: forest.extract(*inputs).ids, lambda: booster.predict(matrix, pred_leaf=True, num_threads=1))
    if not np.array_equal(jobs[0]() - 1 - 12 * np.arange(tree_count), jobs[1]()):
        raise SystemExit("The leaves differ.")
    bit_mask_ns, lightgbm_ns = (min(repeat(job, number=1, repeat=5)) / len(rows) * 1e9 for job in jobs)
    return f"| {tree_count} | {bit_mask_ns:,.0f} ns | {lightgbm_ns:,.0f} ns | {lightgbm_ns / bit_mask_ns:.0f}x |"


if __name__ == "__main__":
    log = read_log(generate_table(10_000, features=16, ctr=0.2))
    (batch,) = ReplaySource.from_log(log).batches()
    rows = FittingRows(batch.ids, batch.numeric, batch.clicked, np.ones((len(batch), 2)), np.full(len(batch), -1.4))
    print("| trees | binning and bit masks | pred_leaf | ratio |\n|---|---|---|---|")
    for tree_count in (100, 600):
        print(measure_leaf_lookup(tree_count, rows, FeatureLayout(log.schema.categories, ())))
