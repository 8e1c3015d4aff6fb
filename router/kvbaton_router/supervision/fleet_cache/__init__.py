"""A router's part in the fleet's cache: who fetches a prefix from whom, and who keeps it."""
