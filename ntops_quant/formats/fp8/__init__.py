"""FP8: e4m3 or e5m2 codes, with a scale for each block."""
