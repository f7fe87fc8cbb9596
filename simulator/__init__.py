"""The ad system in simulated time. It does not depend on log files or the terminal."""
