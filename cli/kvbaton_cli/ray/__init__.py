"""Runs the services, or a worker's ranks, on Ray."""
