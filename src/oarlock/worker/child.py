"""A supervised worker process, and the messages it exchanges with its supervisor."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from oarlock.background import start_thread
from oarlock.model.claims import Outcome
from oarlock.model.errors import SchemaError
from oarlock.telemetry.events import JobEvent
from oarlock.telemetry.failures import describe
from oarlock.worker.heartbeat import Lease, shared_deadline
from oarlock.worker.loading import load_app
from oarlock.worker.processes import exiting, spawning, subprocesses
from oarlock.worker.processes.spawning import ParentState
from oarlock.worker.run_loop import SupervisorLink
from oarlock.worker.settings import WorkerSettings
from oarlock.worker.worker import Worker

log = logging.getLogger("oarlock")


class Start(msgspec.Struct):
    """The supervisor's first message. Each later one is a JobEvent, or the seconds of grace to stop in."""

    parent_state: ParentState
    target: str
    settings: WorkerSettings


class Ready(msgspec.Struct, tag=True):
    lease: int


class ReplacementRequest(msgspec.Struct, tag=True):
    """Start another child now. This one has a stuck job or has spent its `Allowance`, and claims no more."""


class Exiting(msgspec.Struct, tag=True):
    """`unsaved` is saved after the child exits, as until then a stuck thread may still be running the job."""

    unsaved: list[Outcome]
    drained: bool


class StartupFailed(msgspec.Struct, tag=True):
    reason: str
    # No later child of this version could do better.
    fatal: bool = False


Message = Ready | ReplacementRequest | Exiting | StartupFailed


class _SupervisorLink:
    def __init__(self, connection: Connection, shared_file: int) -> None:
        self.supervisor: SupervisorLink | None = self
        self._connection = connection
        self._sending = threading.Lock()
        self.left_work_behind = False
        # Shared memory, not messages: after a long stall, unread renewals would make the lease look expired.
        self._valid_until = shared_deadline(shared_file)

    def send(self, message: Message) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def start_renewing(self, lease: int, valid_until: float) -> Lease:
        self._valid_until[0] = valid_until
        self.send(Ready(lease))
        return Lease(lease, self._valid_until)

    async def give_up(self, lease: int, unsaved: Sequence[Outcome], *, drained: bool) -> None:
        self.announce_exit(unsaved, drained=drained)

    def request_replacement(self) -> None:
        self.send(ReplacementRequest())

    def announce_exit(self, unsaved: Sequence[Outcome], *, drained: bool = False) -> None:
        self.left_work_behind = bool(unsaved)
        self.send(Exiting(list(unsaved), drained))


def main() -> None:
    connection, [shared_file] = spawning.attach()
    start = msgspec.msgpack.decode(connection.recv_bytes(), type=Start)
    supervisor = _SupervisorLink(connection, shared_file)
    sys.path[:] = start.parent_state.path
    try:
        app = load_app(start.target)
        start.parent_state.apply(app)
    except Exception as error:
        supervisor.send(StartupFailed(str(error)))
        sys.exit(1)
    worker = Worker(app, start.settings, start.target)

    def read_messages() -> None:
        with suppress(EOFError, OSError):
            while True:
                message = msgspec.msgpack.decode(connection.recv_bytes(), type=float | JobEvent)
                if isinstance(message, JobEvent):
                    app._hooks.events.emit([message])
                else:
                    worker.stop(message)
        exiting.exit_at_once(1)  # the supervisor is dead, and nothing renews the lease

    async def work() -> int:
        try:
            await worker._work(supervisor)
        except SchemaError as error:
            supervisor.send(StartupFailed(str(error), fatal=True))
            return 1
        except Exception as error:
            log.exception("The worker cannot run")
            supervisor.send(StartupFailed(f"the worker cannot run: {describe(error)}"))
            return 1
        return 0

    start_thread("supervisor-messages", read_messages)
    signal.signal(signal.SIGTERM, lambda *_: start_thread("stop", worker.stop))
    gc.freeze()  # so that collections do not walk everything the application imported
    subprocesses.track(owns_process=True)
    loop = exiting.new_loop()
    status = exiting.run(loop, work())
    if supervisor.left_work_behind:  # a stuck task must not run on, and its outcome is waiting for this exit
        exiting.exit_at_once(status)
    exiting.exit_cleanly(loop, status)
