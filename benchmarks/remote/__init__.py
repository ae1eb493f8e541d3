"""`scripts/evaluate.sh --remote`: the evaluation on another host, over one `ssh` connection."""
