"""Running a `Server` under uvicorn until SIGINT or SIGTERM."""

import gc
import logging
import resource
import signal
import socket
from contextlib import suppress

import uvicorn

from oarlock.model.errors import ConfigurationError
from oarlock.server.application import Server
from oarlock.server.http_protocol import BoundedProtocol

log = logging.getLogger("oarlock")

GRACE = 10
BACKLOG = 2048
# Longer than the idle timeout of common load balancers, which otherwise reuse a closing connection.
KEEP_ALIVE = 75


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise ConfigurationError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(server: Server, listener: socket.socket, *, access_log: bool) -> None:
    class Uvicorn(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Uvicorn waits for open requests, so long polls and event streams are ended first.
            for accepting in self.servers:
                accepting.close()
            await server.__aexit__()
            await super().shutdown(sockets)

    with suppress(ValueError, OSError):  # every long poll is an open file, and 1,024 is a common limit
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    config = uvicorn.Config(
        server,
        interface="asgi3",
        lifespan="on",
        http=BoundedProtocol,
        ws="none",
        log_config=None,
        access_log=access_log,
        server_header=False,
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=GRACE,
    )
    runner = Uvicorn(config)
    # Uvicorn raises the signal again after stopping.
    # With the default handlers, a clean stop would exit as killed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, runner.handle_exit)
    gc.freeze()  # so that full collections skip all imported objects and do not stall requests
    host, port = listener.getsockname()[:2]
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    runner.run([listener])
    log.info("Stopped")
