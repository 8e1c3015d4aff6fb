"""The pydantic models of requests and replies that belong to no single dialect.

In the router, "schema" always means a JSON schema that a client sends. `schema_places.py` finds one
in a request, and `text/json_schema/` rewrites it.
"""
