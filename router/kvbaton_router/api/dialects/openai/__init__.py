"""What OpenAI's three dialects share, with vLLM's extensions. It is no dialect itself."""
