"""Loopback HTTP servers for tests: one that serves a folder, and one that receives webhooks."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count


@contextmanager
def serving(folder):
    """The address of a loopback server for a folder's files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def receiving(failures=0):
    """The address of a loopback webhook, and the list of the JSON that it has accepted. Its first answers may fail."""
    received, calls = [], count()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not (fails := next(calls) < failures):
                received.append(body)
            self.send_response(500 if fails else 204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/secret", received
        finally:
            server.shutdown()
