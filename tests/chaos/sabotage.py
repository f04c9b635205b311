"""Breaking a copy of Oarlock on purpose, to show that the checker notices."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import oarlock

PACKAGE = Path(oarlock.__file__).parent

# Harmless under the lock. Without it, this turns a race that is seldom lost into one that often is.
SLOW_CLAIMS = """
create function {dawdle}() returns trigger language plpgsql
as $$ begin perform pg_sleep(0.05); return null; end $$;
create trigger dawdle after update on {job} for each row
when (new.claim > old.claim and new.task = 'work' and new.flow like '%concurrency%')
execute function {dawdle}();
"""


class Sabotage(NamedTuple):
    # A glob within the package.
    files: str
    pattern: str
    replacement: str
    # Added to PostgreSQL's schema.
    sql: str = ""


SABOTAGES = {
    "fence": Sabotage("store/jobs/*.py", r"job\.claim == claim\.number", "True"),
    # Only PostgreSQL has this lock. SQLite has one writer.
    "limit-lock": Sabotage(
        "store/postgres/migrations/002_*/*.sql",
        r"(order by version desc limit 1) for update\b(?! nowait)",
        r"\1",
        SLOW_CLAIMS,
    ),
    "wake-up": Sabotage(
        "store/fetching/maintenance.py",
        r'(?<="child_ended", )(graphs|suspensions)\.\w+',
        "finalize.adopt_orphans",
    ),
}


def source_for(name: str | None, folder: Path) -> Path:
    """The directory from which the fleet is to import Oarlock."""
    if name is None:
        return PACKAGE.parent
    sabotage, changes = SABOTAGES[name], 0
    copy = shutil.copytree(PACKAGE, folder / "sabotaged" / "oarlock")
    for path in copy.glob(sabotage.files):
        text, count = re.subn(sabotage.pattern, sabotage.replacement, path.read_text())
        if count:
            path.write_text(text)
            changes += count
    if not changes:
        raise LookupError(
            f"the sabotage {name} no longer applies: {sabotage.files} has no {sabotage.pattern}"
        )
    if sabotage.sql:
        (copy / "store/postgres/migrations/001_initial/99_sabotage.sql").write_text(sabotage.sql)
    return copy.parent
