"""The generation spec, and the steps that make one. Nothing here knows a dialect."""
