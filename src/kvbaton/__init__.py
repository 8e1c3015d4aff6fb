"""The engine and protocol that every kvbaton service is built on."""

__version__ = "0.2.0"
