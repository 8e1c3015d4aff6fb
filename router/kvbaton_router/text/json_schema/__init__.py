"""Rewrites a client's JSON schema that llguidance refuses into one that it can enforce.

Start at `rewriting.py`. `reading.py` turns the schema into the rules of `rules.py`. `solving.py`
splits the values that obey them into the shapes of `shapes.py`, with the help of `negation.py`.
`writing.py` gives those as a schema without `allOf`, `oneOf` or `not`.

This runs only in the process of `text/trial.py`, which bounds its time and memory.
"""
