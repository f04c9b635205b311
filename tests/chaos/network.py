"""Machines for a run: network namespaces, each joined by a veth pair to one that holds the database.

The namespaces have no names and no route out, and vanish with the processes in them. Every command here
runs inside one of them, so the real machine's interfaces and firewall are never touched.
"""

import ctypes
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

LOOPBACK = "127.0.0.1"
SUBNET = "10.77.0"
CLONE_NEWNET = 0x40000000
PROGRAMS = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "nft": "nftables"}


def why_unavailable() -> str | None:
    if missing := sorted({package for program, package in PROGRAMS.items() if not shutil.which(program)}):
        return f"network faults need Linux with {' and '.join(missing)} on PATH"
    try:
        with Network() as network, network.hub.dropping(chance(1)):
            network.add_host()
    except (OSError, NetworkError) as error:
        return f"network faults need the privilege to make network namespaces, as root has: {error}"
    return None


def chance(percent: int) -> str:
    """A condition for `Host.dropping` that holds for this share of packets."""
    return f"numgen random mod 100 < {percent}"


class NetworkError(Exception):
    pass


class Host:
    """A new network namespace. A process holds it open until its standard input closes."""

    def __init__(self, stack: ExitStack, number: int) -> None:
        self.address = f"{SUBNET}.{number}"
        # Held by the fault that is disturbing its link.
        self.struck = threading.Lock()
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], text=True, **pipes)
        stack.enter_context(holder)
        if not holder.stdout.readline():
            raise NetworkError(holder.stderr.read().strip())
        self.pid = holder.pid
        self.namespace = f"/proc/{holder.pid}/ns/net"
        # Put before a command, to run it here. The command keeps the process's id.
        self.prefix = ["nsenter", f"--net={self.namespace}"]
        self.ip("link set lo up", f"address add {self.address}/32 dev lo")

    def ip(self, *commands: str) -> None:
        self._run(["ip", "-batch", "-"], "\n".join(commands))

    @contextmanager
    def dropping(self, *conditions: str) -> Iterator[None]:
        """Silently drop the arriving packets that meet any of these nftables conditions."""
        table = f"ip fault{threading.get_native_id()}"
        rules = "".join(f"{condition} drop\n" for condition in conditions)
        chain = f"chain arriving {{\ntype filter hook input priority 0\n{rules}}}"
        self._run(["nft", "-f", "-"], f"table {table} {{\n{chain}\n}}")
        try:
            yield
        finally:
            self._run(["nft", "-f", "-"], f"delete table {table}")

    def _run(self, command: list[str], script: str) -> None:
        outcome = subprocess.run(
            [*self.prefix, *command], input=script + "\n", capture_output=True, text=True
        )
        if outcome.returncode != 0:
            raise NetworkError(outcome.stderr.strip())


class Network:
    """Within its block, this thread is on the hub, as are any threads and processes it starts."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.hub = Host(stack, 1)
            self.hosts: list[Host] = []
            home = stack.enter_context(open("/proc/thread-self/ns/net"))
            with open(self.hub.namespace) as namespace:
                _enter(namespace.fileno())
            stack.callback(_enter, home.fileno())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_host(self) -> Host:
        number = len(self.hosts) + 2
        host, link = Host(self._stack, number), f"host{number}"
        self.hub.ip(f"link add name {link} type veth peer name hub netns {host.pid}")
        for end, device, other in ((self.hub, link, host), (host, "hub", self.hub)):
            end.ip(f"link set {device} up", f"route add {other.address}/32 dev {device} src {end.address}")
        self.hosts.append(host)
        return host


def _enter(namespace: int) -> None:
    """As `os.setns`, which Python 3.11 lacks."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
