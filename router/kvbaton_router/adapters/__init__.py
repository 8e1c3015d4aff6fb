"""The LoRA adapters that a router serves, and gives to its workers."""
