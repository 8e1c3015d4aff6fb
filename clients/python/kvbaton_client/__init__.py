"""HTTP clients for the openai and anthropic SDKs that resume kvbaton's broken streams."""

from kvbaton_client.clients import AsyncResumingClient, ResumingClient

__all__ = ["AsyncResumingClient", "ResumingClient"]
