"""How model families mark their reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # A grammar lets the model choose the line breaks around its reasoning. Otherwise it writes them
    # as Qwen3 does: none before, and a blank line after.
    free_spacing: bool = False
    # The whole reply is a run of Harmony's messages, and `opening` is what each begins with.
    has_channels: bool = False


THINK_TAGS = ReasoningFormat("<think>", "</think>")
FREE_THINK_TAGS = ReasoningFormat("<think>", "</think>", free_spacing=True)
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", free_spacing=True)
CHANNELS = ReasoningFormat("<|start|>assistant", "<|end|>", has_channels=True)
