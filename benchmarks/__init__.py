"""The evaluation: `evaluate.py` runs `cases/` through the `harness/`, and writes a `report/`."""
