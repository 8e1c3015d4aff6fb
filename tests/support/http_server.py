"""Runs one of the standard library's HTTP servers beside a test."""

import contextlib
import threading


@contextlib.contextmanager
def serving(server):
    """Serves in a thread, which also ends if the block fails or skips.

    A thread whose server is closed without a shutdown spins, and takes a core from all later tests.
    """
    with server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
