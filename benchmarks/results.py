"""The results file: one entry per scenario, each saying when and on what it was measured."""

import json
import os
import platform
import re
import sqlite3
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks import scenarios
from benchmarks.bench import Bench
from benchmarks.document import Entry
from benchmarks.measures import Measure


def make_entry(bench: Bench, measures: Sequence[Measure], seconds: float) -> Entry:
    return {
        "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "took_seconds": round(seconds),
        "rounds": bench.rounds,
        "scale": bench.scale,
        "machine": _machine(),
        "versions": {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version, **bench.versions},
        "measures": [_describe(measure) for measure in measures],
    }


def load(path: Path) -> dict[str, Entry]:
    return json.loads(path.read_text()) if path.exists() else {}


def update(path: Path, scenario: str, entry: Entry) -> None:
    """Replace one scenario's entry. Those from another machine or a past scenario go."""
    known = scenarios.discover()
    entries = {
        name: old for name, old in load(path).items() if name in known and old["machine"] == entry["machine"]
    }
    entries = dict(sorted({**entries, scenario: entry}.items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(entries, indent=2) + "\n")


def _describe(measure: Measure) -> dict[str, Any]:
    return {
        "title": measure.title,
        "unit": measure.unit,
        "lower_is_better": measure.lower_is_better,
        "note": measure.note,
        "medians": {label: round(value, 3) for label, value in measure.medians().items()},
        "samples": {label: [round(each, 3) for each in values] for label, values in measure.samples.items()},
        "bars": [
            {**asdict(each.bar), "rival": each.rival, "reached": round(each.reached, 3), "met": each.met}
            for each in measure.verdicts()
        ],
    }


def _machine() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "filesystem": scratch_filesystem(),
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor()


def scratch_filesystem() -> str:
    """The kind of filesystem that holds the databases, which decides what a durable commit costs."""
    scratch = Path(tempfile.gettempdir()).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if scratch.is_relative_to(mount.mountpoint)]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
