"""The tiers below a worker's KV pool: host memory and a disk. Each rank keeps its own heads."""
