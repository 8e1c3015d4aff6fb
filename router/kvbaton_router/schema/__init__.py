"""Fields of requests and replies that belong to no single dialect, and their limits."""
