"""Runs every feature at once under random faults, and checks the promises. See docs/guarantees.md."""

import argparse
import math
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from tests.chaos import network
from tests.chaos.plan import Plan
from tests.chaos.run import Figures, run
from tests.chaos.sabotage import SABOTAGES

FULL_SIZE = {
    "postgres": Plan(database="postgres", jobs=3_000_000, faults=600, rounds=300, seconds=810),
    "sqlite": Plan(database="sqlite", jobs=200_000, faults=50, rounds=30, seconds=80),
}
VIOLATIONS_SHOWN = 5


def main() -> int:
    options = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    results = []
    for database in [options.database] if options.database else FULL_SIZE:
        full = FULL_SIZE[database]
        plan = Plan(
            database=full.database,
            jobs=math.ceil(full.jobs * options.scale),
            faults=0 if options.no_faults else round(full.faults * options.scale),
            rounds=math.ceil(full.rounds * options.scale),
            seconds=full.seconds * options.scale,
            stop_after=options.stop_after,
            seed=options.seed,
            network=database == "postgres" and _has_network(options.no_network),
            sabotage=options.sabotage,
        )
        results.append(_run(plan, options.keep))
        _show(results[-1])
        if options.save:
            options.save.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    return int(any(figures.violations for figures in results))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("database", nargs="?", choices=FULL_SIZE, help="both, unless one is named")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the jobs, faults and time")
    parser.add_argument(
        "--stop-after", type=float, metavar="SECONDS", help="then drain and check what there is"
    )
    parser.add_argument("--seed", type=int, default=1, help="decides the workload and the faults")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="run a copy of Oarlock that lacks this")
    parser.add_argument("--no-faults", action="store_true", help="run the workload alone")
    parser.add_argument("--no-network", action="store_true", help="stay on loopback, with no partitions")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the figures as JSON")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the logs there, even on a failure")
    options = parser.parse_args()
    if not 0 < options.scale <= 10:
        parser.error("--scale must be above 0, and at most 10")
    if options.save and not options.save.parent.is_dir():
        parser.error(f"--save: there is no folder {options.save.parent}")
    return options


def _has_network(declined: bool) -> bool:
    if not declined and (reason := network.why_unavailable()):
        print(f"Running without partitions or packet loss: {reason}", file=sys.stderr)
        return False
    return not declined


def _run(plan: Plan, keep: Path | None) -> Figures:
    began = time.monotonic()

    def say(news: str) -> None:
        print(f"{plan.database} {time.monotonic() - began:6.1f} s  {news}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(prefix="oarlock-chaos-") as folder:
        try:
            return run(plan, Path(folder), say)
        finally:
            if keep:
                say(f"logs are in {shutil.copytree(folder, keep / Path(folder).name, symlinks=True)}")


def _show(figures: Figures) -> None:
    violations = sum(map(len, figures.violations.values()))
    plan = figures.plan
    print(f"\n{plan.database}, seed {plan.seed}: {violations:,} violations in {figures.seconds} s")
    print(
        f"  {figures.jobs:,} jobs, {figures.runs:,} runs, {figures.reruns:,} reruns of jobs meant to run once"
    )
    print("  enqueues:", ", ".join(f"{count:,} {fate}" for fate, count in figures.enqueues.items()))
    print(f"  {sum(figures.faults.values())} faults")
    for kind, count in figures.faults.items():
        print(f"    {kind:30}{count:10,}")
    print(f"  {'check':32}{'cases':>10}{'violations':>12}")
    for name, cases in figures.cases.items():
        found = figures.violations.get(name, [])
        print(f"    {name:30}{cases:10,}{len(found):12,}")
        for violation in found[:VIOLATIONS_SHOWN]:
            print(f"      {violation}")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
