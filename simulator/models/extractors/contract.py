"""The interface between a stacked model and its extractor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simulator.events import FloatArray, IntArray
from simulator.models.contract import Examples, FeatureLayout, Features, Sample
from simulator.models.linear import Linear
from simulator.models.optimizers import get_optimizer
from simulator.specs import Hyperparameters


@dataclass(frozen=True)
class FittingRows(Sample):
    logits: FloatArray  # the base model's prediction, from before it learned the row


type FitExtractor = Callable[[Hyperparameters, FeatureLayout, FittingRows], Extractor]


class Extractor:
    """Transforms columns into features for a head. It is immutable once fitted, so copies of a model share it.

    This base class extracts nothing, and is the placeholder until the first build.
    """

    RATE_SCALE = 1.0  # the `rate_scale` of the head

    def extract(self, features: Features, rows: IntArray, logits: FloatArray) -> Features:
        """Return the features of `rows`, computed row-wise."""
        return Features(np.empty((len(rows), 0), np.int32), features.values)

    def compute_importance(self, head: Linear | None, features: Features) -> dict[str, FloatArray]:
        return {}

    def predict(self, head: Linear, features: Features, rows: IntArray, logits: FloatArray) -> FloatArray:
        """Return the click probabilities of `head` on top of `logits`, which are overwritten."""
        return head.add_logits(self.extract(features, rows, logits), np.arange(len(rows)), logits, True)

    def extract_examples(self, examples: Examples, logits: FloatArray) -> Examples:
        features, rows, labels, label_bias = examples
        return Examples(self.extract(features, rows, logits), np.arange(len(rows)), labels, label_bias)

    def fit_head(self, parameters: Hyperparameters, rows: FittingRows) -> Linear:
        """Return a head that corrects `rows.logits`, trained for one pass over the extracted numeric features."""
        examples = self.extract_examples(rows.examples, rows.logits)
        head = create_head(parameters, numeric_count=examples.features.values.shape[1], rate_scale=self.RATE_SCALE)
        head.fit_scaling(examples.features.values)
        head.learn(examples, rows.logits.copy())
        return head


def create_head(
    parameters: Hyperparameters, category_count: int = 0, numeric_count: int = 0, rate_scale: float = 1
) -> Linear:
    """`rate_scale` reduces the learning rate, because every label updates all the inputs of a head."""
    optimizer = get_optimizer(parameters.optimizer)
    if optimizer.SPARSE_ONLY:
        optimizer = get_optimizer("per-coordinate")
    rate = (parameters.learning_rate or optimizer.DEFAULT_RATE) * rate_scale
    return optimizer(rate, FeatureLayout(("",) * category_count, ("",) * numeric_count), binned=False)
