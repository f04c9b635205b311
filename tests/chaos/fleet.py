"""The processes of a run. Each leads a process group of its own, as if it were a machine."""

import http.client
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

import psutil

from tests.chaos.network import LOOPBACK, Host, Network
from tests.chaos.plan import (
    ENCRYPTION_KEY,
    FOLDER_VARIABLE,
    LEASE,
    PRODUCERS,
    TENANTS,
    VICTIM,
    VICTIM_ROLE,
    WORKER_TOKEN,
    Plan,
    Setting,
)
from tests.support.cluster import SUPERUSER, free_port

ROOT = Path(__file__).parents[2]
GRACE = 1


def address_of(host: Host | None) -> str:
    return host.address if host else LOOPBACK


class Member:
    def __init__(
        self,
        name: str,
        arguments: list[object],
        environment: dict[str, str],
        folder: Path,
        host: Host | None,
        port: int | None,
    ) -> None:
        """`port` is where it answers /ready, if anywhere."""
        self.name = name
        self.host = host
        self._port = port
        # Held by the fault that is striking it.
        self.struck = threading.Lock()
        self._command = [
            *(host.prefix if host else ()),
            sys.executable,
            "-m",
            "tests.chaos.member",
            *map(str, arguments),
        ]
        self._environment = environment
        self._output = folder / f"{name}.log"
        self.start()

    @property
    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def start(self) -> None:
        self._started = self._port is None
        with self._output.open("a") as output:
            self.process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def has_started(self) -> bool:
        """Whether it has ever been ready. Before that, a fault would find it holding nothing."""
        if not self._started:
            probe = http.client.HTTPConnection(address_of(self.host), self._port, timeout=1)
            with suppress(OSError, http.client.HTTPException), closing(probe):
                probe.request("GET", "/ready")
                self._started = probe.getresponse().status == 200
        return self._started

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()

    def end(self) -> None:
        # Once it has been waited for, its id may be another process's. Its children die with it.
        if self.process.returncode is None:
            self.signal_group(signal.SIGKILL)
        self.process.communicate()


class Fleet:
    """Has two of everything. The first of each pair gets the first URL, and the second the second.

    On a network, the servers are on the hub, and every other member has a host of its own.
    """

    def __init__(
        self, plan: Plan, urls: list[str], source: Path, folder: Path, network: Network | None
    ) -> None:
        self._network = network
        self._hub = network and network.hub
        self._urls = urls
        self._folder = folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OARLOCK_")}
        self._environment = inherited | {
            FOLDER_VARIABLE: str(folder),
            "PYTHONPATH": str(source),
            "OARLOCK_ENCRYPTION_KEYS": ENCRYPTION_KEY,
        }
        self._ports = [free_port() for _ in urls]
        self._stack = ExitStack()
        self.workers: list[Member] = []
        self.servers: list[Member] = []
        self.http_workers: list[Member] = []
        self.producers: list[Member] = []
        self.victims: list[Member] = []
        Setting(plan, address_of(self._hub), self._ports).save(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_workers_and_servers(self) -> None:
        keys = ",".join(f"key-of-{tenant}:{tenant}" for tenant in TENANTS)
        for n, port in enumerate(self._ports):
            worker = ["oarlock", "worker", "tests.chaos.tasks:app", "--lease", LEASE, "--grace", GRACE]
            worker += ["--processes", n + 1, "--concurrency", 12, "--log-level", "warning"]
            worker += ["--queues", "default,red,blue,dead," + ("bulk=64" if n else "bulk")]
            # With a health port, a worker that starts during an outage waits for its end.
            host = self._new_host()
            worker += ["--health-host", address_of(host), "--health-port", health_port := free_port()]
            self.workers.append(self._start("worker", n, worker, host, health_port))
            server = ["oarlock", "serve", "--port", port, "--api-keys", keys, "--worker-token", WORKER_TOKEN]
            server += ["--host", address_of(self._hub)]
            self.servers.append(self._start("server", n, server, self._hub, port))
            self.http_workers.append(self._start("http-worker", n, ["http_worker"], self._new_host()))

    def start_producers(self) -> None:
        for n in range(PRODUCERS):
            self.producers.append(self._start("producer", n, ["producer", n], self._new_host()))
        url = self._urls[1].replace(f"//{SUPERUSER}@", f"//{VICTIM_ROLE}@")
        self.victims.append(self._start("producer", VICTIM, ["producer", VICTIM], self._new_host(), url=url))

    def has_started(self) -> bool:
        return all(each.has_started() for each in self.workers + self.servers)

    def producers_are_done(self) -> bool:
        return all(each.process.poll() == 0 for each in self.producers + self.victims)

    def deaths(self) -> list[str]:
        """Describes the processes that have ended with no fault to blame."""
        dead = [each for each in self.producers if each.process.poll()]
        for each in self.workers + self.servers + self.http_workers + self.victims:
            if each.struck.acquire(blocking=False):
                expected = (None, 0) if each in self.victims else (None,)
                dead += [] if each.process.poll() in expected else [each]
                each.struck.release()
        return [f"{each.name} exited with {each.process.returncode}: {each.output[-1500:]}" for each in dead]

    def _new_host(self) -> Host | None:
        return self._network and self._network.add_host()

    def _start(
        self,
        role: str,
        n: int,
        arguments: list[object],
        host: Host | None,
        port: int | None = None,
        url: str = "",
    ) -> Member:
        environment = self._environment | {"OARLOCK_DATABASE_URL": url or self._urls[n]}
        member = Member(f"{role}-{n}", arguments, environment, self._folder, host, port)
        self._stack.callback(member.end)
        return member
