"""The registry of `--optimizer` values. Listing the names imports no NumPy."""

from collections.abc import Callable

lazy from simulator.models.linear import Linear
lazy from simulator.models.optimizers.adaptive import Adaptive
lazy from simulator.models.optimizers.bopr import Bopr
lazy from simulator.models.optimizers.gradient import Constant, Ftrl, Global, PerCoordinate, PerWeight, PerWeightSqrt

# The lambdas defer each lazy import until its optimizer is requested.
_LOADERS: dict[str, Callable[[], type[Linear]]] = {
    "adaptive": lambda: Adaptive,
    "bopr": lambda: Bopr,
    "constant": lambda: Constant,
    "ftrl": lambda: Ftrl,
    "global": lambda: Global,
    "per-coordinate": lambda: PerCoordinate,
    "per-weight": lambda: PerWeight,
    "per-weight-sqrt": lambda: PerWeightSqrt,
}
OPTIMIZERS = tuple(_LOADERS)


def get_optimizer(name: str) -> type[Linear]:
    return _LOADERS[name]()
