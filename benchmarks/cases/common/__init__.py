"""What the cases of several tasks share."""
