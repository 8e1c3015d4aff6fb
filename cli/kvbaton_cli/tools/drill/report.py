"""What a drill found, and how it is printed."""

import statistics
from collections import Counter
from dataclasses import dataclass

from kvbaton_cli.tools.drill.conversations import Conversation
from kvbaton_cli.tools.drill.load import Tally


@dataclass(frozen=True)
class Report:
    conversations: list[Conversation]
    tally: Tally
    growth: Counter[str]  # of the fleet's counters, during the drill
    num_leaked_blocks: int

    @property
    def has_passed(self) -> bool:
        tally = self.tally
        faults = (tally.lost, tally.changed, self.num_leaked_blocks, self.growth["audits:mismatch"])
        return tally.streams > 0 and not any(faults)

    def lines(self) -> list[str]:
        tally, growth = self.tally, self.growth
        moves = [f"{growth[name]} {name}" for name in ("handoffs", "migrations", "failovers")]
        rows = {
            "streams": f"{tally.streams}, with {', '.join(moves)}",
            "streams resumed": f"{tally.resumed} (with Last-Event-ID, after a router's kill)",
            "streams lost": len(tally.lost),
            "streams changed": tally.changed,
            "blocks leaked": self.num_leaked_blocks,
            "requests refused": f"{tally.refused} (before streaming; clients retry these)",
            "longest pause": self._describe_pauses(),
            "KV moved": f"{growth['kv_transfer_bytes']} bytes, in handoffs and migrations",
            "tokens fetched": (
                f"{growth['prefix_fetched_tokens:peer']} from peers, "
                f"{growth['prefix_fetched_tokens:host']} from host memory, "
                f"{growth['prefix_fetched_tokens:disk']} from disk"
            ),
            "audits": (
                f"{growth['audits:match']} matched, {growth['audits:mismatch']} mismatched, "
                f"{growth['audits:skipped']} skipped"
            ),
        }
        lines = [f"{name:18}{value}" for name, value in rows.items()]
        lines += [f"lost: {reason}" for reason in sorted(set(tally.lost))]
        if growth["audits:mismatch"]:
            lines.append("The server's log names the worker at fault in each audit mismatch.")
        return lines

    def _describe_pauses(self) -> str:
        undisturbed_gaps_s = [
            gap_s
            for conversation in self.conversations
            for turn in conversation.turns
            for choice in turn.expected.choices.values()
            for gap_s in choice.gaps_s()
        ]
        usual_s = statistics.median(undisturbed_gaps_s or [0.0])
        pauses_s = self.tally.pauses_s or [0.0]
        return (
            f"{statistics.median(pauses_s):.2f} s for the median stream, {max(pauses_s):.2f} s at "
            f"worst (undisturbed, tokens come every {usual_s:.3f} s)"
        )
