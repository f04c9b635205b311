"""A supervised worker process, and the messages it exchanges with its supervisor."""

import gc
import logging
import mmap
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from oarlock.background import start_thread
from oarlock.model.claims import Outcome
from oarlock.telemetry.events import JobEvent
from oarlock.telemetry.failures import describe
from oarlock.worker import spawning
from oarlock.worker.heartbeat import Lease
from oarlock.worker.loading import load_app
from oarlock.worker.run_loop import SupervisorLink
from oarlock.worker.settings import WorkerSettings
from oarlock.worker.spawning import Inheritance
from oarlock.worker.worker import Worker

log = logging.getLogger("oarlock")


class Orders(msgspec.Struct):
    """The supervisor's first message. Each later one is an event, or a number: stop, with this much grace."""

    inheritance: Inheritance
    target: str
    settings: WorkerSettings


class Working(msgspec.Struct, tag=True):
    lease: int


class Retiring(msgspec.Struct, tag=True):
    """It claims no more, and wants a replacement now."""


class Parting(msgspec.Struct, tag=True):
    """What to save once the process is gone: only then has a stuck thread stopped."""

    unsaved: list[Outcome]
    drained: bool


class Broken(msgspec.Struct, tag=True):
    reason: str


Message = Working | Retiring | Parting | Broken


class _Supervised:
    def __init__(self, line: Connection, shared_file: int) -> None:
        self.supervisor: SupervisorLink | None = self
        self._line = line
        self._sending = threading.Lock()
        # Shared memory is current however long this process has been unable to read messages.
        self._valid_until = memoryview(mmap.mmap(shared_file, 8)).cast("d")

    def send(self, message: Message) -> None:
        with self._sending:
            self._line.send_bytes(msgspec.msgpack.encode(message))

    def start_renewing(self, lease: int, valid_until: float) -> Lease:
        self._valid_until[0] = valid_until
        self.send(Working(lease))
        return Lease(lease, self._valid_until)

    async def give_up(self, lease: int, unsaved: Sequence[Outcome], *, drained: bool) -> None:
        self.announce_exit(unsaved, drained=drained)

    def request_replacement(self) -> None:
        self.send(Retiring())

    def announce_exit(self, unsaved: Sequence[Outcome], *, drained: bool = False) -> None:
        self.send(Parting(list(unsaved), drained))


def main() -> None:
    line, [shared_file] = spawning.attach()
    orders = msgspec.msgpack.decode(line.recv_bytes(), type=Orders)
    supervisor = _Supervised(line, shared_file)
    sys.path[:] = orders.inheritance.path
    try:
        app = load_app(orders.target)
        orders.inheritance.take_up(app)
    except Exception as error:
        supervisor.send(Broken(str(error)))
        sys.exit(1)
    worker = Worker(app, orders.settings, orders.target)

    def obey() -> None:
        with suppress(EOFError, OSError):
            while True:
                order = msgspec.msgpack.decode(line.recv_bytes(), type=float | JobEvent)
                if isinstance(order, JobEvent):
                    app._hooks.events.emit([order])
                else:
                    worker.stop(order)
        os._exit(1)  # the supervisor is dead, and nothing renews the lease

    async def work() -> int:
        try:
            await worker._work(supervisor)
        except Exception as error:
            log.exception("The worker cannot run")
            supervisor.send(Broken(f"the worker cannot run: {describe(error)}"))
            return 1
        return 0

    start_thread("line", obey)
    signal.signal(signal.SIGTERM, lambda *_: start_thread("stop", worker.stop))
    gc.freeze()  # so that collections do not walk everything the application imported
    spawning.run_and_exit(work())
