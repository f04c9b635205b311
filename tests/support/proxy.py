"""A loopback TCP proxy that makes the network between a client and PostgreSQL misbehave."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

LOOPBACK = "127.0.0.1"

# PostgreSQL ends each reply with ReadyForQuery: a tag, a length and the transaction's status.
REPLY_ENDINGS = tuple(b"Z\x00\x00\x00\x05" + status for status in (b"I", b"T", b"E"))


class Proxy:
    """Forwards `port` to `target_port`, adding `latency` seconds in each direction."""

    def __init__(self, target_port: int, host: str = LOOPBACK) -> None:
        self.target_port = target_port
        self.latency = 0.0
        self._listener = socket.create_server((host, 0))
        self.port: int = self._listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)
        self._lock = threading.Lock()
        self._links: list[_Link] = []
        self._traps: list[tuple[bytes, threading.Event]] = []
        self._silent = False
        self._closing = False

    def __enter__(self) -> Self:
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing = True
        # Closing a listener does not interrupt accept(); a connection does.
        socket.create_connection(self._listener.getsockname()).close()
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()

    def go_silent(self) -> None:
        """Swallow all traffic on present and future connections, without closing them."""
        with self._lock:
            self._silent = True
            for link in self._links:
                link.silent = True

    def recover(self) -> None:
        """Serve new connections again. Silenced ones stay silent, as after a failover."""
        with self._lock:
            self._silent = False

    def drop_connections(self) -> None:
        with self._lock:
            links, self._links = self._links, []
        for link in links:
            link.close()

    def drop_reply_to(self, marker: bytes) -> threading.Event:
        """Deliver the next request containing `marker`, then close its connection instead of answering.

        The event is set once the server's whole reply has been discarded. A prepared statement's text
        travels only when it is prepared, so match on a parameter or the statement's name to catch it running.
        """
        dropped = threading.Event()
        with self._lock:
            self._traps.append((marker, dropped))
        return dropped

    def _spring_trap(self, earlier: bytes, chunk: bytes) -> threading.Event | None:
        with self._lock:
            for marker, dropped in self._traps:
                # A marker may straddle two reads, but must end in this one.
                overlap = earlier[max(0, len(earlier) - len(marker) + 1) :]
                if marker in overlap + chunk:
                    self._traps.remove((marker, dropped))
                    return dropped
        return None

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            with self._lock:
                self._links.append(_Link(self, client, silent=self._silent))


class _Link:
    """One client's connection and its counterpart to the server."""

    def __init__(self, proxy: Proxy, client: socket.socket, *, silent: bool) -> None:
        self.silent = silent
        self._proxy = proxy
        self._client = client
        self._server = socket.socket()
        self._reply_dropped: threading.Event | None = None
        if silent:
            return
        try:
            self._server.connect((LOOPBACK, proxy.target_port))
            for end in (self._client, self._server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:
            self.close()
            return
        for relay in (self._relay_requests, self._relay_replies):
            threading.Thread(target=self._run, args=(relay,), daemon=True).start()

    def close(self) -> None:
        for end in (self._client, self._server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _run(self, relay: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            relay()
        # A black hole swallows the goodbye too.
        if not self.silent:
            self.close()

    def _relay_requests(self) -> None:
        earlier = b""
        for chunk in self._deliveries(self._client):
            if self._reply_dropped is None:
                self._reply_dropped = self._proxy._spring_trap(earlier, chunk)
            self._server.sendall(chunk)
            earlier = chunk

    def _relay_replies(self) -> None:
        discarded = b""
        for chunk in self._deliveries(self._server):
            if self._reply_dropped is None:
                self._client.sendall(chunk)
                continue
            discarded += chunk
            if discarded.endswith(REPLY_ENDINGS):
                self.close()
                self._reply_dropped.set()
                return

    def _deliveries(self, source: socket.socket) -> Iterator[bytes]:
        """What `source` sends, each chunk delayed from its own arrival so that delays do not add up."""
        in_flight: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

        def receive() -> None:
            with contextlib.suppress(OSError):
                while chunk := source.recv(65536):
                    in_flight.put((time.monotonic() + self._proxy.latency, chunk))
            in_flight.put(None)

        threading.Thread(target=receive, daemon=True).start()
        for due, chunk in iter(in_flight.get, None):
            time.sleep(max(0.0, due - time.monotonic()))
            if not self.silent:
                yield chunk
