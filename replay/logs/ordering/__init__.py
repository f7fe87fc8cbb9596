"""Joins, sorts and batches a log in bounded memory."""
