"""Moves other libraries' models onto the operators, through the public functions alone."""
