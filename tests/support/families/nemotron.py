"""Variants."""

VARIANTS = {}
