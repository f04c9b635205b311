"""What an import, a move or an installation did, or would do."""

from collections.abc import Callable

import msgspec

MAX_LISTED = 20

# Called with the number of rows done and the total.
Progress = Callable[[int, int], None]


class Report(msgspec.Struct, kw_only=True):
    source: str | None = None
    target: str
    dry_run: bool
    counts: dict[str, int] = {}
    notes: list[str] = []
    # The first few of what could not be brought over. The count "left behind" has them all.
    left_behind: list[str] = []

    def count(self, what: str, how_many: int = 1) -> None:
        if how_many:
            self.counts[what] = self.counts.get(what, 0) + how_many

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def leave_behind(self, what: str, cause: Exception, how_many: int) -> None:
        self.count("left behind", how_many)
        if len(self.left_behind) < MAX_LISTED:
            self.left_behind.append(f"{what}: {cause}")
