"""The short form of the chaos run, and the proof that its checker can fail."""

import os
import re
import socket
import subprocess
import sys
from collections import Counter

import pytest

from tests.chaos import network, sabotage
from tests.chaos.plan import Plan
from tests.chaos.run import run
from tests.support import tools

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(database="postgres", jobs=10_000, faults=18, rounds=5, seconds=8),
        Plan(database="sqlite", jobs=5_000, faults=15, rounds=4, seconds=7),
    ],
    ids=lambda plan: plan.database,
)
@pytest.mark.slow
def test_the_promises_hold_under_every_kind_of_fault(plan, tmp_path):
    holds(plan, tmp_path)


@pytest.mark.slow
@pytest.mark.tools
def test_the_promises_hold_across_machines_with_postgres(tmp_path):
    if sys.platform == "linux" and os.geteuid() == 0:
        tools.program("nftables")
    if reason := network.why_unavailable():
        pytest.skip(reason)
    holds(Plan(database="postgres", jobs=10_000, faults=22, rounds=5, seconds=10, network=True), tmp_path)


@pytest.mark.tools
def test_a_link_can_be_cut_and_mended_and_leads_nowhere_else():
    if reason := network.why_unavailable():
        pytest.skip(reason)
    before = socket.if_nameindex()
    with network.Network() as net, socket.socket(type=socket.SOCK_DGRAM) as receiver:
        host = net.add_host()
        receiver.bind((net.hub.address, 0))
        receiver.settimeout(30)

        def send(text, count=1):
            sender = "socket.socket(type=socket.SOCK_DGRAM)"
            code = (
                f"import socket\nfor _ in range({count}): {sender}.sendto({text}, {receiver.getsockname()})"
            )
            subprocess.run([*host.prefix, sys.executable, "-c", code], check=True)

        with net.hub.dropping(f"ip saddr {host.address}"):
            send(b"cut")
        with net.hub.dropping(network.chance(50)):
            send(b"lossy", 100)
        send(b"mended")
        arrived = Counter(iter(lambda: receiver.recv(100), b"mended"))
        routes = subprocess.check_output([*host.prefix, "ip", "route"], text=True)
    assert arrived.keys() == {b"lossy"}
    assert 10 < arrived[b"lossy"] < 90
    assert [line.split()[0] for line in routes.splitlines()] == [net.hub.address]
    assert socket.if_nameindex() == before


def holds(plan, tmp_path):
    figures = run(plan, tmp_path)
    assert figures.violations == {}
    assert figures.jobs >= plan.jobs
    assert all(figures.faults.values()), figures.faults
    assert all(figures.cases.values()), figures.cases


@pytest.mark.parametrize(
    ("name", "database", "check", "violation"),
    [
        ("fence", "sqlite", "stale", r"the result of claim|from claim"),
        ("limit-lock", "postgres", "limits", r"ran at once"),
        ("wake-up", "sqlite", "stuck", r"\(blocked: (steps|children)\) never ended"),
    ],
)
@pytest.mark.slow
def test_the_checker_catches_sabotage(name, database, check, violation, tmp_path_factory):
    # A run may have to be repeated: a missing lock shows only when two claims race, and on a busy
    # machine other jobs may be unfinished too, which would leave the cause in doubt.
    for n in range(1, 5):
        plan = Plan(
            database=database, jobs=100, faults=0, rounds=2 * n, seconds=1, sabotage=name, patience=3 * n
        )
        figures = run(plan, tmp_path_factory.mktemp(name))
        found = figures.violations.get(check)
        if found and all(re.search(violation, each) for each in found):
            return
    pytest.fail(f"the check {check} missed it, and found {figures.violations}")


def test_a_sabotage_that_no_longer_applies_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sabotage.SABOTAGES, "old", sabotage.Sabotage("store/*.py", "long gone", ""))
    with pytest.raises(LookupError, match="no longer applies"):
        sabotage.source_for("old", tmp_path)
