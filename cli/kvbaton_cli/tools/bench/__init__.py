"""`kvbaton bench`: load for any OpenAI-compatible server, and what its clients saw."""
