"""From a call to its launches: plans, `torch.library` and warm-up."""
