"""LoRA adapters, with no torch: what a model lets them update, and peft's files."""
