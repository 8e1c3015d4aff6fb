"""Runs a model: it loads the weights into a kernel back end, and carries out steps."""
