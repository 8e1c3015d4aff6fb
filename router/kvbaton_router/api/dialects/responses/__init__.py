"""OpenAI's Responses, without stored state."""
