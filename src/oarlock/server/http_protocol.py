"""Uvicorn's HTTP protocol, with the bounds that it lacks on what one connection may hold."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# A request's line and headers together. The same holds for its trailers.
MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 100
# A head must arrive within this time, and a body must grow by `MIN_BODY_BYTES` in each such time.
READ_TIMEOUT = 10.0
MIN_BODY_BYTES = 10_000
# How long a client may leave a full buffer of responses unread.
WRITE_TIMEOUT = 60.0

_TOO_LARGE = b"431 Request Header Fields Too Large"
_TOO_SLOW = b"408 Request Timeout"


class BoundedProtocol(HttpToolsProtocol):
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    # Bytes received since the last piece of a body, or the end of the last request.
    _head_bytes = 0
    # Bytes of body received since `_read_timer` was set.
    _body_bytes = 0
    _awaits_input = True

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_read_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_read_timer()
        if self._write_timer:
            self._write_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if (room := MAX_HEAD_BYTES - self._head_bytes) <= 0:
                self._refuse(_TOO_LARGE)
                return
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            self._awaits_input = True
            super().data_received(piece)
        # Most requests arrive whole, and so need no timer.
        if self._awaits_input and not self._read_timer:
            self._set_read_timer()

    def on_message_begin(self) -> None:
        self._awaits_input = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise OverflowError  # as with any error of the parser's, Uvicorn answers 400 and closes
        self._head_bytes = 0
        self._cancel_read_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._cancel_read_timer()
        # If the answer came before the body's end, the body has cancelled Uvicorn's keep-alive timer.
        self._awaits_input = self.cycle.response_complete
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._write_timer = self.loop.call_later(WRITE_TIMEOUT, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _set_read_timer(self) -> None:
        self._body_bytes = 0
        self._read_timer = self.loop.call_later(READ_TIMEOUT, self._check_progress)

    def _cancel_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _check_progress(self) -> None:
        cycle = self.cycle
        is_our_turn = self.flow.read_paused or (cycle and not cycle.response_complete and not cycle.more_body)
        if is_our_turn or self._body_bytes >= MIN_BODY_BYTES:
            self._set_read_timer()
        else:
            self._refuse(_TOO_SLOW)

    def _refuse(self, status: bytes) -> None:
        cycle = self.cycle
        has_an_answer = cycle and cycle.response_started and (cycle.more_body or not cycle.response_complete)
        if (self._head_bytes or (cycle and cycle.more_body)) and not (
            has_an_answer or self.transport.is_closing()
        ):
            self.transport.write(b"HTTP/1.1 %s\r\ncontent-length: 0\r\nconnection: close\r\n\r\n" % status)
        self.transport.close()
