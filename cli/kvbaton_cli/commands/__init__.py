"""The commands that run services, and their flags."""
