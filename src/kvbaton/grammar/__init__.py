"""Structured output on a worker: which tokens a grammar allows next."""
