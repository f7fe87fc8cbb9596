"""Experiments that are built on replays. Each returns plain data, which `replay.output` formats."""
