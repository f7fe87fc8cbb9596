"""Plans a scenario's arms, simulates them in passes over the log, and assembles the result."""
