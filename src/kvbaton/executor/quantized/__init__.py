"""Reads the quantised modules of a checkpoint. Each layout has a reader here."""
