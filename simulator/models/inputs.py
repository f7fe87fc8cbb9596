"""Maps a `ModelSpec` to an untrained model and to the columns that it reads from the log."""

from copy import replace
from functools import partial

import numpy as np

from simulator.events import Batch, Schema
from simulator.models.contract import MIN_SCORE, FeatureLayout, Model
from simulator.models.fixed import FixedScores, SavedBooster, create_scorer
from simulator.models.plugin import PluginModel, describe_plugin
from simulator.models.raw_columns import RawColumnCodec
from simulator.plugins import PluginSpec
from simulator.specs import BuiltinModel, LightGbmFile, LoggedColumn, ModelSpec, WarmupSpec
lazy from simulator.models.extractors.cnn import CnnExtractor
lazy from simulator.models.extractors.forest import Forest
lazy from simulator.models.extractors.pca import PcaExtractor
lazy from simulator.models.lr import LogisticRegression
lazy from simulator.models.stacked import ResidualModel, StandaloneModel

NO_USER = "no_user"


def can_learn(model: ModelSpec) -> bool:
    if isinstance(model, PluginSpec):
        return describe_plugin(model).learns
    return isinstance(model, BuiltinModel)


def get_raw_columns(model: ModelSpec) -> tuple[str, ...] | None:
    """Return the columns that `model` reads from `Batch.raw`, or None if it reads the encoded features instead."""
    match model:
        case LoggedColumn(name):
            return (name,)
        case LightGbmFile(path):
            return SavedBooster.load(path).columns
        case PluginSpec():
            return describe_plugin(model).columns
    return None


def create_model(spec: WarmupSpec, layout: FeatureLayout, codec: RawColumnCodec | None = None) -> Model:
    """Return an untrained model. `codec` decodes the raw columns of a learning plug-in that reads them."""
    parameters = spec.hyperparameters
    match spec.model:
        case BuiltinModel.LR:
            return LogisticRegression(parameters, layout)
        case BuiltinModel.GBDT:
            fit_forest = partial(Forest, shrinkage=parameters.learning_rate)
            return StandaloneModel(parameters, layout, fit_forest, online=False)
        case BuiltinModel.GBDT_LR:
            return ResidualModel(parameters, layout, Forest)
        case BuiltinModel.PCA_LR:
            return StandaloneModel(parameters, layout, PcaExtractor, online=True)
        case BuiltinModel.CNN_LR:
            CnnExtractor.require_torch()
            return ResidualModel(parameters, layout, partial(CnnExtractor, seed=spec.seed))
        case PluginSpec() if can_learn(spec.model):
            return PluginModel(spec.model, parameters.negative_rate, layout, codec)
    return FixedScores()


class ModelInputs:
    """Selects and encodes the columns that one model reads. `schema` names those of the transformed batches."""

    def __init__(self, spec: WarmupSpec, schema: Schema, feedback: tuple[str, ...]) -> None:
        self.learns = can_learn(spec.model)
        raw_columns = get_raw_columns(spec.model)
        self.codec = RawColumnCodec(raw_columns) if self.learns and raw_columns is not None else None
        self._scorer = create_scorer(spec.model)
        features = spec.features if raw_columns is None else ()
        self._category_indices = [index for index, name in enumerate(schema.categories) if name in features]
        self._numeric_indices = [index for index, name in enumerate(schema.numeric) if name in features]
        categories = tuple(name for name in schema.categories if name in features)
        numeric = tuple(name for name in schema.numeric if name in features)
        # Feedback features are missing for anonymous rows. Every learning model gets this indicator, so that feedback
        # is not credited with revealing which rows are anonymous.
        self._adds_no_user = schema.has_anonymous and self.learns
        if self._adds_no_user:
            numeric += (NO_USER,)
        self.schema = replace(schema, categories=categories, numeric=numeric)
        self.layout = FeatureLayout(categories, numeric + feedback)

    def transform_batch(self, batch: Batch) -> Batch:
        ids = _select_columns(batch.ids, self._category_indices)
        numeric = _select_columns(batch.numeric, self._numeric_indices)
        if self._adds_no_user:
            numeric = np.column_stack([numeric, batch.user == 0])
        raw_cells = self.codec.encode_batch(batch) if self.codec else None
        fixed_score = np.clip(self._scorer(batch), MIN_SCORE, 1 - MIN_SCORE) if self._scorer else None
        return replace(batch, ids=ids, numeric=numeric, raw_cells=raw_cells, fixed_score=fixed_score)


def _select_columns(matrix: np.ndarray, indices: list[int]) -> np.ndarray:
    return matrix if len(indices) == matrix.shape[1] else matrix.take(indices, axis=1)
