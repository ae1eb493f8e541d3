"""What is launched for a layer, and in which order. The callers have checked the arguments."""
