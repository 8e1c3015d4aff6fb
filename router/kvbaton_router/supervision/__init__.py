"""Where each sequence runs, and how it moves: events in, actions out. No I/O and no clock.

Start at `supervisor.py`. `state.py` has the data that every other module works on.
"""
