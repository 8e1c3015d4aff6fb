"""The operator's tools, which talk to services that are already running."""
