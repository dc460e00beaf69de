"""Benchmarks. Each module with a `run(settings)` is a suite; `python -m bench` runs them."""
