"""A worker's decisions: events in, actions out. No I/O, no clock and no tensors.

Start at `engine.py`, which joins the scheduler, the block pool and the two halves of a handoff.
"""
