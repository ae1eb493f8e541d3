"""The public functions. Each checks its arguments, allocates, picks tiles, and launches."""
