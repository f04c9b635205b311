"""Stand-ins for a language model, a payment provider and a publisher, on a free loopback port."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class Services(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.overloaded = {"large"}
        self.requests: list[tuple[str, dict[str, Any]]] = []
        # By path and reference, so that a repeated request has no second effect.
        self.effects: dict[tuple[str, str], dict[str, Any]] = {}


class _Handler(BaseHTTPRequestHandler):
    server: Services

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        if self.path != "/complete":
            self._answer([self.server.effects.setdefault((self.path, body["reference"]), body)])
        elif body["model"] in self.server.overloaded:
            self.send_error(503)
        else:  # like a real model, it never gives the same text twice
            self._answer([*body["prompt"].split()[:4], f"(draft {len(self.server.requests)})"])

    def _answer(self, lines: list[Any]) -> None:
        with suppress(ConnectionError):  # the worker was killed
            self.send_response(200)
            self.end_headers()
            for line in lines:
                self.wfile.write(json.dumps(line).encode() + b"\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def running() -> Iterator[Services]:
    with Services() as services:
        threading.Thread(target=services.serve_forever, args=[0.05]).start()
        try:
            yield services
        finally:
            services.shutdown()
