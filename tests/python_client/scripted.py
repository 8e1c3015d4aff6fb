"""An HTTP server that answers each request by the next line of a script, and breaks as told."""

import contextlib
import json
import threading
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Answer:
    """After its chunks the body does as `then` says: "end" cleanly, "break" off, or "hang"."""

    chunks: list[bytes | float]  # a number is a pause in seconds
    then: str = "end"
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Kvbaton-Resumable": "true"})
    gzip: bool = False


def refusal(status, code=None, **headers):
    body = {"error": {"message": f"refused with {status}", "code": code}}
    headers["Content-Type"] = "application/json"
    return Answer([json.dumps(body).encode()], status=status, headers=headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        self.close_connection = True
        answer = self.server.script.pop(0)
        if callable(answer):
            answer = answer(self)
        if answer is not None:  # or else the connection closes with no response
            with contextlib.suppress(ConnectionError):
                self._answer(answer)

    do_GET = do_POST

    def _answer(self, answer):
        headers = {"Content-Type": "text/event-stream", "Connection": "close"} | answer.headers
        headers |= {"Content-Encoding": "gzip"} if answer.gzip else {}
        self.send_response(answer.status)
        for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        gzip = zlib.compressobj(wbits=31)
        for chunk in answer.chunks:
            if isinstance(chunk, float):
                self.server.ended.wait(chunk)
            elif answer.gzip:
                self._write(gzip.compress(chunk) + gzip.flush(zlib.Z_SYNC_FLUSH))
            elif chunk:
                self._write(chunk)
        if answer.then == "end":
            self._write(b"")
        elif answer.then == "hang":
            self.server.ended.wait()

    def _write(self, chunk):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests, self.ended = [], [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()

    def cursors(self):
        return [request.headers["Last-Event-ID"] for request in self.requests]

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()
