"""Reads log files into the simulator's time-ordered batches.

The imports are lazy so that the command line can import `replay.logs.options` without loading NumPy or Arrow.
"""

lazy from replay.logs.log import Log
lazy from replay.logs.prepared import prepare
lazy from replay.logs.reading import read_log
lazy from replay.logs.summary import LogSummary

__all__ = ["Log", "LogSummary", "prepare", "read_log"]
