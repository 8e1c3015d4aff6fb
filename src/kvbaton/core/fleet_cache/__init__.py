"""A worker's part in the fleet's cache: it fetches prefixes, lends them, and saves them to tiers.

Every fetch is a copy into the prefix cache. A sequence only waits for it, and is then admitted with
an ordinary hit, so a fetch that fails changes nothing but how much is computed.
"""
