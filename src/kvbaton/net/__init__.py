"""What routers, workers and tools share for talking over TCP: links, and HTTP."""
