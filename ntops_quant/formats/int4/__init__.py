"""INT4: integer codes, with a scale and perhaps a zero point for each group."""
