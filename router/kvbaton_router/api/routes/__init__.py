"""The handlers of the API port."""
