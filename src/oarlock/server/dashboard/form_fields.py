"""Reading what was typed into a form, or is in a URL. A blank field is None."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from oarlock.model import checks
from oarlock.model.checks import MAX_ID
from oarlock.model.errors import InvalidJob
from oarlock.model.records import moment
from oarlock.server.dashboard.http import quoted
from oarlock.store.database.operation import T


class Fields:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given

    def text(self, field: str) -> str:
        return self.given.get(field, "").strip()

    def name(self, field: str) -> str | None:
        return checks.key(field, self.given[field]) if self.text(field) else None

    def required(self, field: str) -> str:
        if (name := self.name(field)) is None:
            raise InvalidJob(f"{field} must be given")
        return name

    def choice(self, field: str, *choices: str) -> str | None:
        return checks.choice(field, text, choices) if (text := self.text(field)) else None

    def integer(self, field: str, least: int = 0, most: int = MAX_ID) -> int | None:
        number = self._parse(field, int, "a whole number")
        return None if number is None else checks.integer(field, number, least, most)

    def ids(self, field: str, most: int) -> list[int]:
        if len(words := self.text(field).split(maxsplit=most)) > most:
            raise InvalidJob(f"{field} has more than {most:,} ids")
        return sorted({Fields({field: word}).integer(field, 1) or 0 for word in words})

    def priority(self) -> int | None:
        return self.integer("priority", -checks.MAX_INTEGER, checks.MAX_INTEGER)

    def seconds(self, field: str) -> float | None:
        number = self._parse(field, float, "a number of seconds")
        return None if number is None else checks.duration(field, number)

    def delays(self, field: str) -> float | list[float] | None:
        """One number of seconds, or several between commas."""
        found = [
            Fields({field: word}).seconds(field) or 0 for word in self.text(field).split(",") if word.strip()
        ]
        return found if found[1:] else found[0] if found else None

    def moment(self, field: str) -> datetime | None:
        return moment(self.timestamp(field))

    def timestamp(self, field: str) -> float | None:
        """A time that has no offset is read as UTC."""
        given = self._parse(field, datetime.fromisoformat, "a time such as 2030-01-31T09:00")
        return None if given is None else checks.timestamp(field, given.replace(tzinfo=given.tzinfo or UTC))

    def json(self, field: str) -> Any:
        try:
            return msgspec.json.decode(quoted(self.given.get(field, "null")))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidJob(f"{field} must be JSON: {error}") from None

    def _parse(self, field: str, parse: Callable[[str], T], expected: str) -> T | None:
        try:
            return parse(text) if (text := self.text(field)) else None
        except ValueError:
            raise checks.refuse(field, expected, self.text(field)) from None
