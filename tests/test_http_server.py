import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.http_server import serving


def test_a_skip_leaves_no_thread_behind():
    before = set(threading.enumerate())
    server = HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)
    with pytest.raises(pytest.skip.Exception), serving(server):
        pytest.skip("a program is missing")
    assert set(threading.enumerate()) <= before
