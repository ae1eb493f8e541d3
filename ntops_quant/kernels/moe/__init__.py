"""Pairs that stand before and after an expert layer's GEMMs."""
