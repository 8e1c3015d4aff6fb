"""How model families write tool calls: `interface.py` says what each format provides."""
