"""A worker's health port."""

import json
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from oarlock.errors import ConfigurationError
from oarlock.worker.threads import start_thread


class HealthServer(ThreadingHTTPServer):
    """`/health` is 200 while the process lives. `/ready` is 200 once `is_ready` says so."""

    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise ConfigurationError(f"cannot open the health port {port}: {error}") from None
        self.is_ready: Callable[[], bool] = lambda: False
        start_thread("health", lambda: self.serve_forever(poll_interval=3600))


class _Handler(BaseHTTPRequestHandler):
    server: HealthServer
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/health":
                self._answer(200, "healthy")
            case "/ready":
                self._answer(*((200, "ready") if self.server.is_ready() else (503, "not ready")))
            case _:
                self._answer(404, "not found")

    def _answer(self, status: int, text: str) -> None:
        body = json.dumps({"status": text}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass  # probes would drown the log
