"""Tensor parallelism: the processes, or ranks, among which one worker divides its model.

Rank 0 is the leader. It alone has an engine and links to routers, and it sends each batch to the
other ranks, its followers. A worker without tensor parallelism is a leader with no followers.
"""
