"""The evaluation: each `bench_<task>.py` lists its `CASES`, and `evaluate.py` runs them."""
