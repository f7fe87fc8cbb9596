"""What-if sweeps: one replay for each combination of settings, and which of them to choose."""
