"""Checks and times a case."""
