"""Storing text in a PostgreSQL database whose encoding, such as LATIN1, lacks most characters.

In JSON such a character becomes its escape, which reads back the same. An error's text gets the same escapes.
A name must match when it is read back, so one that the database cannot hold is refused.
"""

import codecs
import json
import re
from typing import Any

from oarlock.model.errors import InvalidJob

# The parameters that are an error's text, and `args`, which is several JSON values joined.
_ESCAPED = frozenset({"type", "message", "traceback", "last_error", "error", "args"})
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")
_PYTHON_NAMES = {"KOI8R": "koi8_r", "KOI8U": "koi8_u"}


class NarrowEncoding:
    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self._codec = codecs.lookup(_PYTHON_NAMES.get(name, name.replace("WIN", "cp"))).name
        except LookupError:
            self._codec = "ascii"

    def escape(self, text: str) -> str:
        return text if self._holds(text) else _BEYOND_ASCII.sub(self._escape_character, text)

    def check(self, what: str, text: str) -> str:
        if not self._holds(text):
            raise InvalidJob(
                f"{what} {text!r:.80} has a character that this {self.name} database cannot hold"
            )
        return text

    def fit(self, value: Any, name: str = "") -> Any:
        """A query's parameters, as the database can take them."""
        if isinstance(value, str):
            is_escaped = name in _ESCAPED or value.startswith(("{", "[", '"'))
            return self.escape(value) if is_escaped else self.check(f"the {name}", value)
        if isinstance(value, dict):
            return {key: self.fit(each, key) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.fit(each, name) for each in value]
        return value

    def _escape_character(self, match: re.Match[str]) -> str:
        return match[0] if self._holds(match[0]) else json.dumps(match[0])[1:-1]

    def _holds(self, text: str) -> bool:
        try:
            text.encode(self._codec)
        except UnicodeEncodeError:
            return False
        return True
