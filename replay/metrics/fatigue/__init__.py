"""Estimates ad fatigue from the log, and the clicks that an arm gains by reducing its users' exposure."""
