"""The public Python API.

Its names are imported lazily, so that the command line starts without NumPy or Numba.
"""

from replay.version import VERSION as __version__
lazy from replay.api import InputError, Scenario, read_log
lazy from replay.api.experiments import backtest, generate, inspect, run, simulate
lazy from replay.api.gate import check
lazy from replay.api.report import Result
lazy from replay.api.stored import compare, load
lazy from replay.api.sweep import sweep

__all__ = [
    "InputError",
    "Result",
    "Scenario",
    "__version__",
    "backtest",
    "check",
    "compare",
    "generate",
    "inspect",
    "load",
    "read_log",
    "run",
    "simulate",
    "sweep",
]
