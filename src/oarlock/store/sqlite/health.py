"""Keeping a SQLite file and its write-ahead log small, and what `oarlock doctor` says of them."""

from pathlib import Path

from oarlock.model.findings import Finding, fine, megabytes, problem
from oarlock.store.database.operation import Op, query
from oarlock.store.sqlite.connection import WAL_SIZE_LIMIT, SQLiteConnection

# A forced checkpoint holds up writers while it waits for readers, so it does not wait long.
CHECKPOINT_WAIT_MS = 200
# Freed pages up to this many are kept, as new jobs will soon want them.
SPARE_PAGES = 2048
PAGES_AT_ONCE = 2048
OVERSIZED_WAL = 4 * WAL_SIZE_LIMIT


def wal_size(path: Path) -> int:
    try:
        return Path(f"{path.resolve()}-wal").stat().st_size
    except FileNotFoundError:
        return 0


def return_space() -> Op[None]:
    """Possible only in a file that Oarlock created. Any other reuses its free pages."""
    [(incremental, free)] = yield query("free_pages")
    if incremental and free > SPARE_PAGES:
        for _ in range(min(free - SPARE_PAGES, PAGES_AT_ONCE)):
            yield query("return_page")


def force_checkpoint(connection: SQLiteConnection) -> None:
    """SQLite's own checkpoints yield to readers, and so never finish while reads overlap."""
    connection.run_script(f"pragma busy_timeout = {CHECKPOINT_WAIT_MS};\npragma wal_checkpoint(truncate);\n")


def examine(path: Path) -> Op[list[Finding]]:
    size = wal_size(path)
    wal = fine("write-ahead log", megabytes(size))
    if size > OVERSIZED_WAL:
        wal = problem(
            "write-ahead log",
            f"{path.name}-wal has grown to {megabytes(size)}",
            "End the read transaction that some process keeps open. A running worker then shrinks it.",
        )
    [(journal_mode,)] = yield query("journal_mode")
    journal = fine("journal mode", journal_mode)
    if journal_mode != "wal":
        remedy = "Run `pragma journal_mode = wal`, and see that no other program sets it back."
        journal = problem(
            "journal mode", f"it is {journal_mode}, so readers and writers block each other", remedy
        )
    return [wal, journal]
