"""What a router or a worker can do beyond the first release.

A router states its features in its greeting, and a worker in its Hello. A peer that states none is
of the first release. Neither side sends a new kind of message to a peer without the feature, and a
record goes only to workers that have every feature in its `needs`.

Features travel as plain strings, so that a peer can state ones that this release does not know.
"""

from enum import StrEnum


class Feature(StrEnum):
    # A worker sends Computing, which tells the router what a crash interrupted.
    STEP_REPORTS = "step-reports"
    # Fetched says whether any block was read, and Status from which workers reads hang.
    READ_REPORTS = "read-reports"
    # A worker's grammars know the tokens of all tokenizer files, and Metaspace decoders.
    WHOLE_TOKENIZER = "whole-tokenizer"
    # A worker states its cache groups, and understands `frees_blocks` in Run and Receive.
    CACHE_GROUPS = "cache-groups"
    # A worker computes a record's adapter, and fetches it with FetchAdapter.
    ADAPTERS = "adapters"
    # A worker shares itself among flows, and queues `with_overflow` of its `max_sequences`.
    FLOWS = "flows"
    # A worker applies a record's `allowed_token_ids` and `bad_words`.
    TOKEN_FILTERS = "token-filters"
    # A worker sends Preempted.
    PREEMPTION_REPORTS = "preemption-reports"
    # A worker keeps the output of resumable streams, and understands Recall and Billed.
    KEPT_STREAMS = "kept-streams"
    # A worker lets peers read its prefix cache, and fetches from theirs. A router relays that.
    PREFIX_FETCH = "prefix-fetch"
    # A worker gives the same bits at every computation, and understands the messages of audits.
    AUDITS = "audits"


FEATURES: tuple[str, ...] = tuple(feature.value for feature in Feature)
