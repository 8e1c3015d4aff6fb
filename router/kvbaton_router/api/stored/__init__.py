"""Stateful Responses: stored, continued, and run in the background. See docs/responses.md."""
