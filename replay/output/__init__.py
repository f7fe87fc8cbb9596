"""Formats results as text, tables and charts, for the terminal, HTML, Markdown and JUnit."""
