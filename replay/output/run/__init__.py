"""The text, tables and charts of a replay, a drill or a simulation."""
