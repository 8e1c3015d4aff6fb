"""Rewrites a JSON schema that llguidance refuses into one that it can enforce.

`reading` turns the schema into `rules`. `solving` splits the values that obey them into `shapes`,
with the help of `negation`. `writing` gives those as a schema without `allOf`, `oneOf` or `not`.
This runs only in the trial process, which bounds its time and memory.
"""
