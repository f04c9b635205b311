"""Stand-ins for customers' endpoints, on a free loopback port."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Request(NamedTuple):
    at: float
    event: Any
    status: int


class Receivers(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.retry_after = "2"
        # By path: the statuses of its next answers. After those it answers 200.
        self.answers: dict[str, list[int]] = {}
        self.requests: dict[str, list[Request]] = defaultdict(list)


class _Handler(BaseHTTPRequestHandler):
    server: Receivers

    def do_POST(self) -> None:
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = (self.server.answers.get(self.path) or [200]).pop(0)
        self.server.requests[self.path].append(Request(time.time(), event, status))
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def running() -> Iterator[Receivers]:
    with Receivers() as receivers:
        threading.Thread(target=receivers.serve_forever, args=[0.05]).start()
        try:
            yield receivers
        finally:
            receivers.shutdown()
