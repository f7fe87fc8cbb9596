"""Scenarios: their settings, each declared once, and their arms."""

from replay.scenario.scenario import PRESETS, ArmSettings, Scenario, read_config
from replay.scenario.settings import MODELS, OPTIMIZERS
from simulator.settings import format_flag

__all__ = ["MODELS", "OPTIMIZERS", "PRESETS", "ArmSettings", "Scenario", "format_flag", "read_config"]
