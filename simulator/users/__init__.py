"""Synthetic users: their traffic, the ads offered to them, and their click behavior."""
