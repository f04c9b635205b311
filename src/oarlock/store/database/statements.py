"""Named SQL statements, read from files and spelled for one database and one driver.

A file holds statements, each under a line `-- name: NAME`. Besides `:parameters` they may use:

    {job}                                 the table, view or function of that name
    {now}                                 the database's clock, in seconds since 1970
    {lock}, {lock_or_skip}                a row lock, on a database that has them
    {lock_shared}                         a shared row lock, which blocks only those two and a delete
    x {among}(select ...){once}           membership in a subquery that is certain to run only once
    {@name}                               the text of another statement
    x in bigint[:ids], x in text[:names]  membership in a list parameter
    rows(:list as id bigint, name text)   a list of tuples, as a table
"""

import re
from collections.abc import Mapping
from importlib.resources.abc import Traversable
from itertools import chain
from typing import Any, Literal

import msgspec

Style = Literal["named", "pyformat", "numbered"]

_PARAMETER = re.compile(r"(?<![:\w']):([a-z_]+)\b")
_WRITES = re.compile(r"\b(?:insert|update|delete)\b|\{lock|^-- writes", re.MULTILINE)
_encode = msgspec.json.Encoder().encode


def read_statements(*folders: Traversable) -> dict[str, str]:
    statements: dict[str, str] = {}
    for file in chain.from_iterable(folder.iterdir() for folder in folders):
        if file.name.endswith(".sql"):
            _, *parts = re.split(r"^-- name: (\w+)\n", file.read_text("utf-8"), flags=re.MULTILINE)
            for name, text in zip(parts[::2], parts[1::2], strict=True):
                if name in statements:
                    raise ValueError(f"two statements are named {name}")
                statements[name] = text
    return statements


def writes(source: str) -> bool:
    """Whether the statement needs a write transaction. A line `-- writes` marks a function that does."""
    return _WRITES.search(re.sub(r"--(?! writes$).*", "", source, flags=re.MULTILINE)) is not None


class Statement:
    def __init__(self, sql: str, *, writes: bool) -> None:
        sql = re.sub(r"^\s*--.*\n", "", sql, flags=re.MULTILINE).strip().removesuffix(";")
        self.writes = writes
        self._names = list(dict.fromkeys(_PARAMETER.findall(sql)))
        self.text: dict[Style, str] = {
            "named": sql,
            "pyformat": _PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%")),
            "numbered": _PARAMETER.sub(lambda match: f"${self._names.index(match[1]) + 1}", sql),
        }

    def values(self, parameters: Mapping[str, Any], style: Style) -> Any:
        """The parameters as a driver takes them. Lists travel as JSON, which every driver can send."""
        values = [
            _encode(value).decode() if isinstance(value := parameters[name], list) else value
            for name in self._names
        ]
        return values if style == "numbered" else dict(zip(self._names, values, strict=True))
