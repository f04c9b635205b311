"""Comparing a database's objects with those that the migrations make. Each database says how to list both."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from oarlock.model.findings import Finding, fine, problem
from oarlock.store.database import migrations
from oarlock.store.database.operation import Op, dialect, query

CHECK = "schema"
MAX_REPORTED = 20
RESTORE = "Restore it from what `oarlock migrate --sql` prints."


class Definition(NamedTuple):
    # Equal for two definitions that differ only in their spelling.
    essence: str
    # Empty if it is too long to be worth showing.
    shown: str = ""
    remedy: str = RESTORE


# By kind and name.
Objects = Mapping[tuple[str, str], Definition]


def examine(expected: Objects, found: Objects, is_harmful: Callable[[str, str], bool]) -> Op[list[Finding]]:
    """An object that a site has added is a problem only if its kind and name are `is_harmful`."""
    [(version, _)] = yield query("schema_version")
    if version > migrations.shipped((yield from dialect()))[-1].version:
        return [fine(CHECK, f"not checked: version {version} is newer than this Oarlock")]
    problems = []
    for (kind, name), wanted in expected.items():
        if (actual := found.get((kind, name))) is None:
            if kind != "column" or ("table", name.partition(".")[0]) in found:
                state = "missing or disabled" if kind == "trigger" else "missing"
                problems.append(problem(CHECK, f"{kind} {name} is {state}", wanted.remedy))
        elif actual.essence != wanted.essence:
            change = f"is `{actual.shown}`, and should be `{wanted.shown}`" if actual.shown else "was changed"
            remedy = f"Drop it. {wanted.remedy}" if kind == "index" else wanted.remedy
            problems.append(problem(CHECK, f"{kind} {name} {change}", remedy))
    for kind, name in sorted(found.keys() - expected.keys()):
        if is_harmful(kind, name):
            problems.append(
                problem(CHECK, f"{kind} {name} was added, and can refuse Oarlock's rows", "Drop it.")
            )
    if rest := problems[MAX_REPORTED:]:
        problems[MAX_REPORTED:] = [problem(CHECK, f"and {len(rest):,} more differences", RESTORE)]
    return problems or [fine(CHECK, f"it is as the migrations to version {version} leave it")]
