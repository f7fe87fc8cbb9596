"""The text, tables and charts of a sweep."""
