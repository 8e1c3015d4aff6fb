"""A checkpoint's files, in a folder or on the hub. Nothing here imports torch."""
