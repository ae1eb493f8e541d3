"""E5M6: 12-bit floats, with a scale for each row. It is a cast alone, and no weight format."""
