"""`kvbaton doctor`: checks whether this host can move KV."""
