"""Fault injection: the kinds of fault, their schedules, and their effects on impressions and clicks."""
