"""The Python API. Every public name is imported through this package, so the shadowing check always runs first."""

from replay.shadowing import validate_no_shadowing
lazy from replay.logs import read_log
lazy from replay.scenario import Scenario
lazy from simulator.errors import InputError

__all__ = ["InputError", "Scenario", "read_log"]

validate_no_shadowing()
