"""Feature extractors, which each retrain fits to transform the input columns for a linear head."""
