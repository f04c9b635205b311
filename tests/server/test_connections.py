"""What one connection can make the server, or a worker's health port, hold."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn

from oarlock.server import http_protocol
from oarlock.server.http_protocol import MAX_HEAD_BYTES, BoundedProtocol
from oarlock.worker import health
from tests.support.cluster import free_port

GET = b"GET / HTTP/1.1\r\nhost: h\r\n"
POST = b"POST / HTTP/1.1\r\nhost: h\r\n"
HEADER = b"x: " + b"y" * 1000 + b"\r\n"
MOST_SENT = 50 * 2**20


class Application:
    """Reads the body, unless the path is /early, and answers once `may_answer` is set."""

    def __init__(self):
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.cut_off = asyncio.Event()

    async def __call__(self, scope, receive, send):
        while scope["path"] != "/early" and (await receive()).get("more_body"):
            pass
        await self.may_answer.wait()
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] == "/large":
            for _ in range(MOST_SENT // 2**20):
                await send({"type": "http.response.body", "body": bytes(2**20), "more_body": True})
            self.cut_off.set()
        await send({"type": "http.response.body"})


@pytest.fixture
def application():
    return Application()


@pytest.fixture
async def port(application):
    config = uvicorn.Config(
        application, http=BoundedProtocol, lifespan="off", timeout_keep_alive=1000, log_config=None
    )
    config.load()
    state = uvicorn.server.ServerState()
    server = await asyncio.get_running_loop().create_server(
        lambda: BoundedProtocol(config, state, {}), "127.0.0.1", 0
    )
    yield server.sockets[0].getsockname()[1]
    application.may_answer.set()
    server.close()


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(http_protocol, "READ_TIMEOUT", 0.1)


@asynccontextmanager
async def connected(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def is_cut_off(port, start, repeated, pause=0.0):
    async with connected(port) as (_, writer):
        writer.write(start)
        try:
            for _ in range(1000 if pause else MOST_SENT // len(repeated)):
                writer.write(repeated)
                await writer.drain()
                await asyncio.sleep(pause)
        except ConnectionError:
            return True
    return False


ENDLESS = {
    "headers": (GET, HEADER),
    "one header": (GET + b"x: ", b"y" * 1000),
    "path": (b"GET /", b"y" * 1000),
    "blank lines": (b"", b"\r\n" * 500),
    "trailers": (POST + b"transfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n", HEADER),
    "pipelined requests": ((GET + b"\r\n") * 200, b"\r\n" * 500),
}


@pytest.mark.parametrize("what", ENDLESS)
async def test_endless_input_is_cut_off(port, application, what):
    application.may_answer.clear()
    assert await is_cut_off(port, *ENDLESS[what])


@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"431")])
async def test_the_limit_on_a_head_is_exact(port, excess, status):
    async with connected(port) as (reader, writer):
        writer.write((GET + b"x: ").ljust(MAX_HEAD_BYTES - 4 + excess, b"y") + b"\r\n\r\n")
        assert (await reader.readline()).split()[1] == status


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"", []),
        (GET, [b"408"]),
        (POST + b"content-length: 10\r\n\r\nhalf", [b"408"]),
        (GET + b"\r\n" + GET, [b"200"]),
        (b"POST /early HTTP/1.1\r\ncontent-length: 10\r\n\r\n", [b"200"]),
    ],
)
async def test_a_request_that_is_never_finished_is_dropped(port, hasty, sent, statuses):
    async with connected(port) as (reader, writer):
        writer.write(sent)
        assert [answer[:3] for answer in (await reader.read()).split(b"HTTP/1.1 ")[1:]] == statuses


@pytest.mark.parametrize("start", [GET + b"x: ", POST + b"content-length: 100000\r\n\r\n"])
async def test_a_trickle_is_dropped(port, hasty, start):
    assert await is_cut_off(port, start, b"y", pause=0.01)


async def test_a_long_poll_and_a_large_body_are_left_alone(port, hasty, application):
    application.may_answer.clear()
    async with connected(port) as (reader, writer):
        writer.write(POST + b"content-length: 200000\r\n\r\n" + bytes(200_000))
        async with connected(port) as (idle, _):
            await idle.read()
        writer.write(b"\r\n")  # as some clients send after a body
        async with connected(port) as (idle, _):
            await idle.read()
        application.may_answer.set()
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_a_client_that_never_reads_is_dropped(port, application, monkeypatch):
    monkeypatch.setattr(http_protocol, "WRITE_TIMEOUT", 0.1)
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"GET /large HTTP/1.1\r\n\r\n")
        await application.cut_off.wait()


@pytest.mark.slow
async def test_oarlock_serve_has_these_bounds(sqlite_url, make_project):
    port = free_port()
    make_project(sqlite_url).start("serve", "--port", port, "--dev").await_log("Listening on")
    assert await is_cut_off(port, GET, HEADER)


async def test_the_health_port_has_bounds_too(monkeypatch):
    with health.HealthServer("127.0.0.1", 0) as server:
        port = server.server_address[1]
        assert await is_cut_off(port, GET, HEADER * 30)
        monkeypatch.setattr(health, "READ_TIMEOUT", 0.1)
        assert await is_cut_off(port, GET + b"x: ", b"y", pause=0.01)
