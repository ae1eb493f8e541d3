"""Whole models in vLLM's engine, with and without the plugin: `python -m benchmarks.engine`."""
