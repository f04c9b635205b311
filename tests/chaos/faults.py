"""The faults. Each strikes something that the run started, lasts a while, and puts it right."""

import random
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import psycopg

from tests.chaos.application import connect
from tests.chaos.fleet import GRACE, Fleet, Member
from tests.chaos.network import Host, Network, chance
from tests.chaos.plan import DIE_IN_ENQUEUE, DISK_FULL, LEASE, VICTIM_ROLE, WRITE_REFUSED
from tests.chaos.replication import Pair

# A worker is promised to exit this long after its grace period, and gets as long again for a busy machine.
EXIT_ALLOWANCE = 2 * 8
# In requests: the commits of Oarlock and of the application, and any prepared statement.
REPLY_MARKERS = (b"commit", b"COMMIT", b"_pg3_")


class Dice(random.Random):
    """One fault's chances, and its waits, which a run that is being abandoned cuts short."""

    abandoned: threading.Event

    def linger(self, shortest: float, longest: float) -> None:
        """Wait for some number of leases."""
        self.abandoned.wait(self.uniform(shortest, longest) * LEASE)


class Fault(NamedTuple):
    kind: str
    # Faults overlap, unless they need the same lock.
    lock: threading.Lock
    # Gives False if it found nothing to strike.
    strike: Callable[[Dice], bool | None]
    has_target: Callable[[], bool] = lambda: True


def kill(member: Member, dice: Dice) -> None:
    member.process.kill()
    member.process.wait()
    dice.linger(0, 0.5)
    member.end()
    member.start()


def terminate(member: Member, dice: Dice) -> None:
    member.process.terminate()
    try:
        member.process.wait(GRACE + EXIT_ALLOWANCE)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"{member.name} did not exit after SIGTERM") from None
    member.end()
    member.start()


def _freeze(send_signal: Callable[[int], None], dice: Dice) -> None:
    send_signal(signal.SIGSTOP)
    dice.linger(0.5, 2.2)
    send_signal(signal.SIGCONT)


def freeze(member: Member, dice: Dice) -> None:
    _freeze(member.process.send_signal, dice)


def freeze_machine(member: Member, dice: Dice) -> None:
    _freeze(member.signal_group, dice)


def _strike_child(act: Callable[[psutil.Process], None], member: Member, dice: Dice) -> bool:
    if children := member.children():
        with suppress(psutil.NoSuchProcess):
            act(dice.choice(children))
            return True
    return False


def kill_child(member: Member, dice: Dice) -> bool:
    return _strike_child(psutil.Process.kill, member, dice)


def freeze_child(member: Member, dice: Dice) -> bool:
    return _strike_child(lambda child: _freeze(child.send_signal, dice), member, dice)


def kill_in_enqueue(folder: Path, member: Member, dice: Dice) -> bool:
    """The producer times the blow itself, as only it knows when a call is under way."""
    (folder / DIE_IN_ENQUEUE).touch()
    with suppress(subprocess.TimeoutExpired):
        member.process.wait(5 * LEASE)
    struck = member.process.returncode == -signal.SIGKILL
    assert struck or member.process.returncode is None, f"{member.name} died: {member.output[-1500:]}"
    (folder / DIE_IN_ENQUEUE).unlink()
    kill(member, dice)
    return struck


def process_faults(fleet: Fleet, folder: Path) -> list[list[Fault]]:
    """For each kind, the faults to choose from."""
    kinds = {
        "kill -9 of a child": (kill_child, fleet.workers),
        "kill -9 of a supervisor": (kill, fleet.workers),
        "kill -9 of a server": (kill, fleet.servers),
        "kill -9 of an HTTP worker": (kill, fleet.http_workers),
        "kill -9 in an enqueue": (partial(kill_in_enqueue, folder), fleet.victims),
        "SIGSTOP of a producer": (freeze, fleet.victims),
        "SIGSTOP of a child": (freeze_child, fleet.workers),
        "SIGSTOP of a supervisor": (freeze, fleet.workers),
        "SIGSTOP of a whole worker": (freeze_machine, fleet.workers),
        "SIGSTOP of a server": (freeze, fleet.servers),
        "SIGSTOP of an HTTP worker": (freeze, fleet.http_workers),
        "SIGTERM of a worker": (terminate, fleet.workers),
    }
    return [
        [Fault(kind, member.struck, partial(strike, member), member.has_started) for member in members]
        for kind, (strike, members) in kinds.items()
    ]


def network_faults(network: Network) -> list[list[Fault]]:
    def disturb(to_hub: bool, losses: tuple[int, int] | None, host: Host, dice: Dice) -> None:
        share = chance(dice.randint(*losses)) if losses else ""
        with ExitStack() as stack:
            stack.enter_context(host.dropping(f"ip saddr {network.hub.address} {share}"))
            if to_hub:
                stack.enter_context(network.hub.dropping(f"ip saddr {host.address} {share}"))
            # Some outlast the 10 s after which PostgreSQL ends a transaction of Oarlock's.
            dice.linger(*((5, 8) if dice.random() < 0.2 else (0.5, 3)))

    kinds = {
        "partition": partial(disturb, True, None),
        "one-way partition": partial(disturb, False, None),
        "packet loss": partial(disturb, True, (5, 40)),
    }
    return [
        [Fault(kind, host.struck, partial(strike, host)) for host in network.hosts]
        for kind, strike in kinds.items()
    ]


def postgres_faults(pair: Pair, victim: Member, network: Network | None) -> list[list[Fault]]:
    def crash(dice: Dice) -> None:
        pair.primary.stop("immediate")
        dice.linger(0, 1.2)
        pair.primary.start()
        pair.await_synchrony()

    def fail_over(dice: Dice) -> None:
        pair.primary.stop("immediate")
        pair.promote_standby()
        pair.build_standby()

    def fail_over_silently(dice: Dice) -> None:
        """The primary's machine vanishes, so no connection to it is closed or refused."""
        port = pair.primary.port
        with network.hub.dropping(f"tcp dport {port}", f"tcp sport {port}"), ExitStack() as stack:
            for host in network.hosts:
                stack.enter_context(host.dropping(f"tcp sport {port}"))
            dice.linger(0, 1)
            pair.primary.stop("immediate")
            pair.promote_standby()
            dice.linger(1, 4)
        pair.build_standby()

    def kill_in_commit(dice: Dice) -> bool:
        if not victim.struck.acquire(blocking=False):
            return False
        try:
            with pair.commits_held():
                give_up = time.monotonic() + LEASE
                while time.monotonic() < give_up and not dice.abandoned.wait(0.1):
                    if pair.is_committing(VICTIM_ROLE):
                        kill(victim, dice)
                        return True
        finally:
            victim.struck.release()
        dice.linger(1, 1)  # tries that followed one another at once would let nothing commit
        return False

    def drop_replies(dice: Dice) -> bool:
        dropped = 0
        for _ in range(10):
            dropped += pair.proxy.drop_reply_to(dice.choice(REPLY_MARKERS)).wait(0.3)
            dice.linger(0, 0.1)
        return dropped > 0

    def go_silent(dice: Dice) -> None:
        proxy = pair.proxy
        proxy.go_silent()
        dice.linger(0.3, 2)
        proxy.recover()
        dice.linger(0, 1)
        proxy.drop_connections()  # the application's own connections would wait for ever

    def hold_snapshot(dice: Dice) -> bool:
        held = False
        with suppress(psycopg.OperationalError), closing(connect(pair.direct_url)) as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("select count(*) from orders")
            held = True
            dice.linger(2, 5)
        return held

    server, path, reader = (threading.Lock() for _ in range(3))
    return [
        [Fault("immediate stop of PostgreSQL", server, crash)],
        [Fault("promotion of the standby", server, fail_over)],
        *([[Fault("promotion in a partition", server, fail_over_silently)]] if network else []),
        [Fault("kill -9 in a commit", server, kill_in_commit)],
        [Fault("dropped replies", path, drop_replies)],
        [Fault("silent network", path, go_silent)],
        [Fault("held snapshot", reader, hold_snapshot)],
    ]


def sqlite_faults(url: str, folder: Path) -> list[list[Fault]]:
    def hold(begin: str, shortest: float, longest: float, dice: Dice) -> None:
        with closing(connect(url)) as connection:
            connection.execute(begin)
            connection.execute("select count(*) from orders")
            dice.linger(shortest, longest)

    def fill_disk(dice: Dice) -> bool:
        (folder / WRITE_REFUSED).unlink(missing_ok=True)
        (folder / DISK_FULL).touch()
        for _ in range(100):  # free pages within the file last for a while
            if (folder / WRITE_REFUSED).exists() or dice.abandoned.wait(0.1):
                break
        dice.linger(0.3, 1.5)
        (folder / DISK_FULL).unlink()
        return (folder / WRITE_REFUSED).exists()

    writer, reader = threading.Lock(), threading.Lock()
    return [
        [Fault("outside writer", writer, partial(hold, "begin immediate", 0.3, 1.7))],
        [Fault("full disk", writer, fill_disk)],
        [Fault("held snapshot", reader, partial(hold, "begin", 2, 5))],
    ]


class Storm:
    """Deals the kinds like cards, so that each comes up once before any comes up again."""

    def __init__(self, kinds: list[list[Fault]], seed: int) -> None:
        self.struck: Counter[str] = Counter({choices[0].kind: 0 for choices in kinds})
        self._kinds = kinds
        self._random = random.Random(f"{seed} faults")
        self._dealt = self._deal()
        self._hand: list[tuple[Fault, Dice]] = []
        self._under_way: dict[Future[bool | None], tuple[Fault, Dice]] = {}
        self._abandoned = threading.Event()
        self._threads = ThreadPoolExecutor(len(kinds))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self._threads.shutdown()

    def strike(self) -> str | None:
        """Start the first fault in hand whose target is free, and give its kind."""
        if not self._hand:
            self._hand = next(self._dealt)
        for fault, dice in self._hand:
            if not fault.lock.locked() and fault.has_target() and fault.lock.acquire(blocking=False):
                self._hand.remove((fault, dice))
                self._under_way[self._threads.submit(_strike, fault, dice)] = fault, dice
                return fault.kind
        return None

    def count_dealt(self) -> int:
        """The faults that are over or under way. Takes back those that missed, and raises their errors."""
        for future in [future for future in self._under_way if future.done()]:
            fault, dice = self._under_way.pop(future)
            if future.result() is False:
                self._hand.append((fault, dice))
            else:
                self.struck[fault.kind] += 1
        return self.struck.total() + len(self._under_way)

    def _deal(self) -> Iterator[list[tuple[Fault, Dice]]]:
        while True:
            hand = []
            for choices in self._random.sample(self._kinds, len(self._kinds)):
                dice = Dice(self._random.random())
                dice.abandoned = self._abandoned
                hand.append((self._random.choice(choices), dice))
            yield hand


def _strike(fault: Fault, dice: Dice) -> bool | None:
    try:
        return fault.strike(dice)
    finally:
        fault.lock.release()
