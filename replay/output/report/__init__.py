"""Renders a page as HTML: a standalone file, or the output of a notebook cell."""
