"""Streams that a client can resume on any router. docs/architecture.md explains how."""
