"""The HTTP port on which a worker answers `/health`, `/ready` and `/metrics`."""

import io
import json
import logging
import socket
import sys
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TYPE_CHECKING

from oarlock.background import start_loop
from oarlock.model.errors import ConfigurationError
from oarlock.store.database.database import Database

if TYPE_CHECKING:
    from oarlock.telemetry.prometheus import Exporter

log = logging.getLogger("oarlock")

MAX_HEAD_BYTES = 64 * 1024
READ_TIMEOUT = 10.0


# Not an HTTPServer, which looks its own name up before it listens: that can take half a minute.
class HealthServer(ThreadingTCPServer):
    """`/health` is 200 while the process lives. `/ready` and `/metrics` are 503 until `watch`."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise ConfigurationError(f"cannot open the health port {port}: {error}") from None
        self.is_ready: Callable[[], bool] = lambda: False
        self.exporter: Exporter | None = None
        start_loop("health", lambda: self.serve_forever(poll_interval=3600))

    def watch(self, database: Database, is_ready: Callable[[], bool]) -> None:
        from oarlock.telemetry.prometheus import Exporter

        self.is_ready, self.exporter = is_ready, Exporter(database)

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(error := sys.exception(), OSError):  # an OSError only means the probe hung up
            log.error("The health port could not answer", exc_info=error)


class _Handler(BaseHTTPRequestHandler):
    server: HealthServer
    timeout = 10

    def handle(self) -> None:
        """Reads the request first: `timeout` is for each read, so a trickle could hold a thread for ever."""
        deadline, head = time.monotonic() + READ_TIMEOUT, b""
        while b"\n\r\n" not in head and b"\n\n" not in head:
            self.connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            if len(head) >= MAX_HEAD_BYTES or not (piece := self.connection.recv(MAX_HEAD_BYTES - len(head))):
                return
            head += piece
        self.connection.settimeout(self.timeout)
        self.rfile.close()
        self.rfile = io.BytesIO(head)
        super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/health":
                self._send_status(200, "healthy")
            case "/ready" if self.server.is_ready():
                self._send_status(200, "ready")
            case "/metrics" if exporter := self.server.exporter:
                self._send(200, f"{exporter.media_type}; charset=utf-8", exporter.render())
            case "/ready" | "/metrics":
                self._send_status(503, "not ready")
            case _:
                self._send_status(404, "not found")

    do_HEAD = do_GET

    def _send_status(self, status: int, text: str) -> None:
        self._send(status, "application/json", json.dumps({"status": text}).encode())

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass  # probes would drown the log
