"""Delivery policies: rules, priorities and the pacer."""
