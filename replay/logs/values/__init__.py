"""Parsers from raw columns to times, numbers, labels and hashes. Results do not depend on the file format."""
