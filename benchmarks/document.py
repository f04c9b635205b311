"""The figures in docs/performance.md. Each block lies between a comment that names it and `<!-- end -->`."""

import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.measures import format_figure

Entry = dict[str, Any]
Entries = Mapping[str, Entry]

_BLOCK = re.compile(r"^(<!-- figures: (\w+) ?(.*) -->\n)(?s:.*?)(?=^<!-- end -->)", re.MULTILINE)
WIDTH = 130
# Two figures that are closer than this ratio can swap places from one run to the next.
LEVEL = 1.1
# A measure with more cases than this is shown as its lowest and its highest.
MOST_CASES = 4

# How each system is spelled, and where it keeps its jobs unless that is SQLite.
SYSTEMS = {
    "oarlock": ("Oarlock", "PostgreSQL"),
    "graphile-worker": ("graphile-worker", "PostgreSQL"),
    "pg-boss": ("pg-boss", "PostgreSQL"),
    "pgqueuer": ("PgQueuer", "PostgreSQL"),
    "procrastinate": ("Procrastinate", "PostgreSQL"),
    "dbos": ("DBOS", "PostgreSQL"),
    "bullmq": ("BullMQ", "Redis"),
    "celery": ("Celery", "Redis"),
    "dramatiq": ("Dramatiq", "Redis"),
    "taskiq": ("Taskiq", "Redis"),
    "huey": ("Huey", "SQLite"),
}
PLATFORMS = {
    "python": "Python",
    "node": "Node",
    "postgresql": "PostgreSQL",
    "redis": "Redis",
    "sqlite": "SQLite",
}


class Column(NamedTuple):
    """One measure, which is the first of its scenario whose title matches `pattern`."""

    heading: str
    scenario: str
    pattern: str = ""
    on_sqlite: bool = False

    def measure(self, entries: Entries) -> Entry | None:
        measures = entries[self.scenario]["measures"] if self.scenario in entries else []
        return next((each for each in measures if re.search(self.pattern, each["title"])), None)

    def by_system(self, entries: Entries) -> dict[str, float]:
        """A peer has the figure of its best setting, and Oarlock that of its defaults."""
        if not (measure := self.measure(entries)):
            return {}
        medians, best = measure["medians"], min if measure["lower_is_better"] else max
        figures = {}
        for name, (_, store) in SYSTEMS.items():
            if name == "oarlock":
                labels = ["oarlock, SQLite" if self.on_sqlite and "oarlock, SQLite" in medians else name]
            elif (store == "SQLite") == self.on_sqlite:
                labels = [label for label in medians if label.partition(", ")[0] == name]
            else:
                continue
            if found := [medians[label] for label in labels if label in medians]:
                figures[name] = best(found)
        return figures


COMPARISONS = {
    "throughput": [
        Column("Drain", "drain"),
        Column("Bulk enqueue", "enqueue_bulk"),
        Column("Single enqueues, 1 caller", "enqueue_single", "from 1 conn"),
        Column("Single enqueues, 32 callers", "enqueue_single", "from 32 conn"),
    ],
    "response": [
        Column("Start delay, median", "latency", "p50"),
        Column("Start delay, p99", "latency", "p99"),
        Column("Idle processor time", "idle", "Processor"),
        Column("Idle memory", "idle", "Memory"),
    ],
    "sqlite": [
        Column("Drain on SQLite", "drain_sqlite", on_sqlite=True),
        Column("Start delay on SQLite", "latency_sqlite", on_sqlite=True),
        Column("Idle processor time on SQLite", "idle", "Processor", on_sqlite=True),
    ],
    "durable": [Column("Durable tasks", "workflows", "durable tasks")],
}
ON_POSTGRESQL = Column("PostgreSQL", "workloads", r"jobs, PostgreSQL")
ON_SQLITE = Column("SQLite", "workloads", r"jobs, SQLite")


def rewrite(page: str, entries: Entries) -> str:
    def block(match: re.Match[str]) -> str:
        parts = [part for part in _BLOCKS[match[2]](entries, *match[3].split()) if part]
        return (
            match[1] + "\n\n".join(parts or ["These figures have not been measured on this machine."]) + "\n"
        )

    return _BLOCK.sub(block, page)


def _setting(entries: Entries) -> Iterable[str]:
    if not entries:
        return
    machine = next(iter(entries.values()))["machine"]
    days = sorted({entry["measured_at"][:10] for entry in entries.values()})
    versions = {name: version for entry in entries.values() for name, version in entry["versions"].items()}
    spelled = PLATFORMS | {name: spelling for name, (spelling, _) in SYSTEMS.items()}
    used = [f"{spelling} {versions[name]}" for name, spelling in spelled.items() if name in versions]
    sampling = _sampling(entries)
    if any(entry["scale"] < 1 for entry in entries.values()):
        sampling += " Some scenarios ran at a reduced `--scale`, and the tables give their sizes."
    yield _paragraph(
        f"All figures were measured on {_listed(days)}, on one machine: {machine['processor']}, with "
        f"{machine['cores']} cores and {machine['memory_gib']} GiB, running {machine['system']} on "
        f"{machine['filesystem']}. "
        f"The database, the worker and the producer share those cores. {sampling} The versions were "
        f"{_listed(used)}."
    )


def _sampling(entries: Entries) -> str:
    repeated = {f"`{name}`": entry["rounds"] for name, entry in entries.items() if entry["rounds"] > 1}
    if not repeated:
        return "Each figure is from a single round, so read small differences as noise."
    medians = f"of {' or '.join(map(str, sorted(set(repeated.values()))))} rounds"
    if len(repeated) == len(entries):
        return f"Most figures are the median {medians}."
    return (
        f"The scenarios {_listed(sorted(repeated))} give medians {medians}. The others ran once, so read "
        "small differences there as noise."
    )


def _comparison(entries: Entries, name: str) -> Iterable[str]:
    columns = [each for each in COMPARISONS[name] if each.by_system(entries)]
    if not columns:
        return
    measures, figures = (
        [each.measure(entries) for each in columns],
        [each.by_system(entries) for each in columns],
    )
    rows = []
    for system, (spelling, store) in SYSTEMS.items():
        if any(system in each for each in figures):
            cells = [_cell(system, *each) for each in zip(figures, measures, strict=True)]
            rows.append([spelling, "SQLite" if columns[0].on_sqlite else store, *cells])
    headings = [
        f"{each.heading} ({measure['unit']})" for each, measure in zip(columns, measures, strict=True)
    ]
    yield _table(["System", "Store", *headings], rows, text_columns=2)
    notes = {measure["note"]: measure["title"] for measure in measures if measure["note"]}
    yield "\n".join(
        _bullet(f"{re.sub(r', p50| from .*', '', title)}. {note}") for note, title in notes.items()
    )


def _cell(system: str, figures: dict[str, float], measure: Entry) -> str:
    if system not in figures:
        return ""
    best = (min if measure["lower_is_better"] else max)(figures.values())
    return f"**{format_figure(best)}**" if figures[system] == best else format_figure(figures[system])


def _peers_ahead(entries: Entries) -> Iterable[str]:
    lines = []
    for column in (each for columns in COMPARISONS.values() for each in columns):
        if (ours := (figures := column.by_system(entries)).pop("oarlock", None)) is None:
            continue
        measure = column.measure(entries)
        lower = measure["lower_is_better"]
        ahead = [
            name
            for name, theirs in figures.items()
            if (ours > theirs * LEVEL if lower else theirs > ours * LEVEL)
        ]
        ahead.sort(key=figures.get, reverse=not lower)
        if peers := [f"{SYSTEMS[name][0]} ({format_figure(figures[name])})" for name in ahead]:
            against = f"against Oarlock's {format_figure(ours)} {measure['unit']}"
            lines.append(_bullet(f"**{column.heading}:** {_listed(peers)}, {against}."))
    yield "\n".join(lines) or "No peer was ahead by that much."


def workload_rates(entries: Entries) -> dict[str, dict[str, float]]:
    """For each database, the drain rate of each workload."""
    on_postgresql, on_sqlite = ON_POSTGRESQL.measure(entries), ON_SQLITE.measure(entries)
    if not (on_postgresql and on_sqlite):
        return {}
    labels = on_sqlite["medians"]
    return {"PostgreSQL": {label: on_postgresql["medians"][label] for label in labels}, "SQLite": labels}


def _workloads(entries: Entries) -> Iterable[str]:
    if not (rates := workload_rates(entries)):
        return
    measure = ON_POSTGRESQL.measure(entries)
    medians = measure["medians"]
    rows = [
        [
            "Nothing (a plain job)" if label == "plain" else label[0].upper() + label[1:],
            format_figure(rate),
            f"{rate / medians['plain']:.0%}",
            *(format_figure(medians[f"{label}, {how}"]) for how in ("snapshot held", "4 processes")),
            format_figure(rates["SQLite"][label]),
        ]
        for label, rate in rates["PostgreSQL"].items()
    ]
    yield f"{measure['title'].removesuffix(', PostgreSQL')}, in {measure['unit']}:"
    yield _table(
        ["Each job has", "PostgreSQL", "Share of plain", "Snapshot held", "4 processes", "SQLite"], rows
    )
    yield "![The same drain rates as bars](../benchmarks/workloads.svg)"


def _others(entries: Entries, *scenarios: str) -> Iterable[str]:
    """The measures of these scenarios that no other block shows."""
    columns = [ON_POSTGRESQL, ON_SQLITE, *(each for columns in COMPARISONS.values() for each in columns)]
    shown = [each.measure(entries) for each in columns]
    measures = [each for name in scenarios if name in entries for each in entries[name]["measures"]]
    rows = [[each["title"], each["unit"], _cases(each["medians"])] for each in measures if each not in shown]
    yield _table(["Measure", "Unit", "Result"], rows, text_columns=3) if rows else ""


def _cases(medians: dict[str, float]) -> str:
    def case(label: str) -> str:
        name = "library" if label == "oarlock" else label.removeprefix("oarlock, ")
        return f"{format_figure(medians[label])} ({name})"

    if len(medians) == 1 and (label := next(iter(medians))).startswith("oarlock"):
        return format_figure(medians[label])
    if len(medians) > MOST_CASES:
        return f"From {case(min(medians, key=medians.get))} to {case(max(medians, key=medians.get))}"
    return ", ".join(map(case, medians))


def _table(headings: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(headings) - text_columns)
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [headings, *rows])
    return "\n".join([first, rule, *rest])


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _bullet(text: str) -> str:
    return _paragraph(f"- {text}", "  ")


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


_BLOCKS: dict[str, Callable[..., Iterable[str]]] = {
    "setting": _setting,
    "comparison": _comparison,
    "peers_ahead": _peers_ahead,
    "workloads": _workloads,
    "others": _others,
}
