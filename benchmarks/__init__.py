"""Benchmarks. `python -m benchmarks` runs those for a CPU, and writes their tables to the docs."""
