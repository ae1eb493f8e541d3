"""Small device functions that applications share, and that belong to no format."""
