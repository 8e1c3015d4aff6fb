"""What a supervisor counts."""

from dataclasses import dataclass

from kvbaton.counters import counter


@dataclass(slots=True)
class Counters:
    prompt_tokens: int = counter("Prompt tokens of accepted requests.")
    cached_prompt_tokens: int = counter("Prompt tokens that a prefix cache had.")
    generated_tokens: int = counter("Tokens received from workers.")
    handoffs: int = counter("Sequences moved from prefill to decode with their KV.")
    migrations: int = counter("Running sequences moved off a draining worker with their KV.")
    failovers: int = counter("Sequences resumed after a worker was lost.")
    resumed_sequences: int = counter("Sequences that continue what an earlier request began.")
    restored_tokens: int = counter("Tokens of those that did not have to be generated again.")
    transfer_breaker_trips: int = counter("Times that failing reads stopped a pair's handoffs.")
