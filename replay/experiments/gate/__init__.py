"""The CI gate: replay a baseline's scenario, and fail if online metrics have regressed."""
