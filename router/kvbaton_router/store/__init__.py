"""Stored responses, in SQLite or PostgreSQL. Nothing here knows HTTP or reads what it stores.

The modules `url`, `settings`, `types` and `errors` are light. The others import SQLAlchemy, and
only a router that has a store imports them.
"""
