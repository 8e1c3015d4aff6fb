"""What a model is: its config, its layers and its sizes. Nothing here imports torch."""
