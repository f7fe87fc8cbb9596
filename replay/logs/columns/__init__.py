"""Assigns roles to a log's columns, and decodes their values."""
