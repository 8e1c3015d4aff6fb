"""The APIs that clients speak. `interface.py` defines a dialect, and `registry.py` lists them."""
