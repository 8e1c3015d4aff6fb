"""Tensor parallelism: a worker's leading rank, and the ranks that follow it."""
