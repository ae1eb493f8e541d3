"""Pairs that multiply matrices."""
