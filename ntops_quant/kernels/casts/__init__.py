"""Pairs that convert between floats and the quantized formats."""
