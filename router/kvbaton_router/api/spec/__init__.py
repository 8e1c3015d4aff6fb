"""The generation spec, and the functions that make one. Nothing here knows a dialect."""
