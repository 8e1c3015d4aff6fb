"""Audits: a finished sequence is computed again, and must give the same logprobs, bit for bit."""
