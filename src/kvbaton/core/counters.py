"""What an engine counts."""

from dataclasses import dataclass

from kvbaton.counters import counter


@dataclass(slots=True)
class Counters:
    steps: int = counter("Steps that computed something.")
    prompt_seconds: float = counter("Time in steps that went to prefill.")
    stream_seconds: float = counter("Time in steps that went to decode.")
    computed_tokens: int = counter("Tokens run through the model.")
    recomputed_tokens: int = counter("Tokens computed again because KV was lost.")
    prefix_cache_hit_tokens: int = counter("Tokens whose KV was found in the prefix cache.")
    drafted_tokens: int = counter("Draft tokens of speculative decoding.")
    accepted_draft_tokens: int = counter("Draft tokens that were accepted.")
    preemptions: int = counter("Sequences preempted.")
    adapter_loads: int = counter("LoRA adapters fetched from a router and made resident.")
    kv_transfer_bytes: int = counter("KV bytes read from other workers and committed.")
    kv_transfers: int = counter("Handoffs to this worker that were committed.")
    kv_transfer_failures: int = counter("Handoffs to this worker that ended in recompute.")
    prefix_fetch_failures: int = counter("Fetches of a prefix from a peer that failed.")
    lease_revocations: int = counter("Leases that this worker ended without a commit.")
