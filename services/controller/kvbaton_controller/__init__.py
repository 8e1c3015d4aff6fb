"""The lifecycle controller: it drains and stops routers and workers, and scales the workers."""
