"""Arm metrics, and comparisons with confidence intervals. Only `replay.metrics.schema` has no heavy imports."""
