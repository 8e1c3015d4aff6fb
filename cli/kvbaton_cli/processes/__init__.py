"""Starts and watches processes on this host: the services of `serve`, and a worker's ranks."""
