"""The scoring cost of a model, as an operation count that needs no timing."""

from math import log2

from simulator.specs import BuiltinModel, Hyperparameters, LoggedColumn, ModelSpec

# The extractor dimensions that no setting changes.
COMPONENT_COUNT = 64
EMBEDDING_DIM, FILTER_COUNT, FILTER_WIDTH = 4, 8, 3


def estimate_scoring_cost(model: ModelSpec, parameters: Hyperparameters, feature_count: int) -> float | None:
    """Count the weights read and the tree nodes visited to score one impression. None for a saved model or plug-in."""
    lr, splits = 1 + feature_count, parameters.trees * log2(parameters.leaves)
    match model:
        case BuiltinModel.LR:
            return lr
        case BuiltinModel.GBDT:
            return splits + parameters.trees
        case BuiltinModel.GBDT_LR:
            return lr + splits + parameters.trees
        case BuiltinModel.PCA_LR:
            return lr * COMPONENT_COUNT
        case BuiltinModel.CNN_LR:
            return lr + splits + parameters.trees * EMBEDDING_DIM * (1 + FILTER_COUNT * FILTER_WIDTH) + 2 * FILTER_COUNT
        case LoggedColumn():
            return 0
    return None
