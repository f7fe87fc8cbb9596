"""CNN+: each tree's leaf is embedded, a convolution runs along the trees, and pooling gives the features."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from threading import Lock
from typing import Any

import numpy as np
lazy import torch

from simulator.errors import InputError
from simulator.events import FloatArray, IntArray
from simulator.models.contract import FeatureLayout, Features, Ids, compute_label_logits
from simulator.models.cost import EMBEDDING_DIM, FILTER_COUNT, FILTER_WIDTH
from simulator.models.extractors.contract import Extractor, FittingRows
from simulator.models.extractors.forest import Forest
from simulator.models.linear import Linear
from simulator.specs import Hyperparameters

_EPOCH_COUNT, _BATCH_SIZE, _LEARNING_RATE = 2, 512, 0.01
_MAX_BLOCK_LEAVES = 2**17  # in one forward pass
_THREAD_COUNT_LOCK = Lock()


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Limit PyTorch to one thread: arms already run in parallel, and sums must not depend on the core count."""
    with _THREAD_COUNT_LOCK:
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)


class CnnExtractor(Extractor):
    RATE_SCALE = 0.5

    @staticmethod
    def require_torch() -> None:
        if not find_spec("torch"):
            raise InputError('--model cnn-lr needs PyTorch. In a clone of adreplay, run: pip install ".[cnn]"')

    def __init__(self, parameters: Hyperparameters, layout: FeatureLayout, rows: FittingRows, seed: int) -> None:
        self._forest = Forest(parameters, layout, rows)
        rng, leaf_values = np.random.default_rng(seed), self._forest.leaf_values.ravel()
        embedding = rng.normal(0, 0.05, (1 + len(leaf_values), EMBEDDING_DIM))
        embedding[1:, 0] = leaf_values / (leaf_values.std() if leaf_values.any() else 1)
        filters = rng.normal(0, (FILTER_WIDTH * EMBEDDING_DIM) ** -0.5, (FILTER_COUNT, EMBEDDING_DIM, FILTER_WIDTH))
        self._weights = [torch.tensor(w, dtype=torch.float32) for w in (embedding, filters, np.zeros(FILTER_COUNT))]
        if len(leaf_values):
            self._train(rows, rng)
        # In float64, rounding errors that depend on the batch size are too small to change a float32 feature.
        self._weights = [tensor.detach().double() for tensor in self._weights]

    @_use_one_thread()
    def _train(self, rows: FittingRows, rng: np.random.Generator) -> None:
        leaves = self._forest.extract(rows, np.arange(len(rows)), rows.logits).ids
        offsets = torch.tensor(compute_label_logits(rows.logits, rows.label_bias), dtype=torch.float32)
        labels = torch.tensor(rows.labels, dtype=torch.float32)
        slopes, bias = torch.zeros(2 * FILTER_COUNT), torch.zeros(1)
        optimizer = torch.optim.Adam([w.requires_grad_() for w in (*self._weights, slopes, bias)], _LEARNING_RATE)
        for _ in range(_EPOCH_COUNT):
            for batch in np.array_split(rng.permutation(len(rows)), len(rows) // _BATCH_SIZE + 1):
                logits = offsets[batch] + self._forward(leaves[batch]) @ slopes + bias
                optimizer.zero_grad()
                torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
                optimizer.step()

    def _forward(self, leaves: Ids) -> Any:
        embedding, filters, bias = self._weights
        embedded = torch.nn.functional.embedding(torch.from_numpy(leaves), embedding).transpose(1, 2)
        activations = torch.conv1d(embedded, filters, bias, padding=FILTER_WIDTH // 2).relu()
        return torch.cat([activations.mean(2), activations.amax(2)], 1)

    @_use_one_thread()
    def extract(self, features: Features, rows: IntArray, logits: FloatArray) -> Features:
        leaves = self._forest.extract(features, rows, logits).ids
        pooled = np.zeros((len(rows), 2 * FILTER_COUNT), np.float32)
        if tree_count := leaves.shape[1]:
            step = _MAX_BLOCK_LEAVES // tree_count
            for start in range(0, len(rows), step):
                pooled[start : start + step] = self._forward(leaves[start : start + step]).numpy()
        return Features(np.empty((len(rows), 0), np.int32), pooled)

    def compute_importance(self, head: Linear | None, features: Features) -> dict[str, FloatArray]:
        return self._forest.compute_importance(head, features)
