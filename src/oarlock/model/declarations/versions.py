"""One version of a task as it is published, and applying a task's versions to a call."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from oarlock.model import codec
from oarlock.model.declarations import pieces, schemas
from oarlock.model.errors import InvalidJob
from oarlock.model.json_options import from_plain
from oarlock.model.options import Settings
from oarlock.model.signature import Signature


class Declaration(msgspec.Struct, frozen=True):
    """One version of a task. `options` are plain JSON values, and `schema` is its arguments' JSON Schema."""

    task: str
    version: str
    options: dict[str, Any]
    schema: dict[str, Any]
    published_at: datetime


class Published(msgspec.Struct, frozen=True):
    """A row of the table `declaration`. `options`, `schema`, `pieces` and `parameters` are JSON."""

    task: str
    version: str
    options: str
    schema: str
    pieces: str
    # What SQL checks: {name: {"required": bool, "types": [...] or null}}, and whether other names may come.
    parameters: str
    takes_more: bool


def published(task: str, settings: Settings, signature: Signature) -> Published:
    schema = signature.json_schema
    options = {
        option: codec.peek(value) if option == "retry" else msgspec.to_builtins(value)
        for option, value in settings.values.items()
        if option != "run_at" and not isinstance(value, datetime)
    }
    split = {
        option: pieces.split(value, signature) if option in settings.templates else [codec.encode(value)]
        for option, value in options.items()
    }
    parameters = {
        name: {"required": name in schema["required"], "types": schemas.types(each, schema)}
        for name, each in schema["properties"].items()
    }
    texts = [codec.encode(each) for each in (options, schema, split, parameters)]
    version = hashlib.sha256("".join(texts).encode()).hexdigest()[:12]
    return Published(task, version, texts[0], texts[1], texts[2], texts[3], schema["additionalProperties"])


class Versions:
    """The versions of one task, newest first. The newest gives the options, and any may take the args."""

    def __init__(self, rows: Sequence[Published]) -> None:
        self._task = rows[0].task
        self._options = codec.peek(rows[0].options)
        self._pieces = msgspec.json.decode(rows[0].pieces, type=pieces.Pieces)
        self._schemas = [codec.peek(row.schema) for row in rows]

    def settings(self, args: str, given: Mapping[str, Any]) -> Settings:
        """Check the arguments, and give the declared options with the `given` ones in their place."""
        arguments = codec.peek(args)
        complaints = [schemas.complaint(schema, arguments) for schema in self._schemas]
        if all(complaints):
            raise InvalidJob(
                f"the arguments do not fit the published declaration of {self._task}: {complaints[0]}"
            )
        declared = {
            option: self._options[option] if option in given else self._fill(option, arguments)
            for option in self._pieces
        }
        settings = Settings().overridden(from_plain(declared)).overridden(given)
        if (field := settings.values.get("append")) and not isinstance(arguments.get(field), list):
            raise InvalidJob(f"append needs argument {field!r} of {self._task} to be given, as a list")
        return settings

    def _fill(self, option: str, arguments: dict[str, Any]) -> Any:
        if (filled := pieces.fill(self._pieces[option], arguments)) is None:
            raise InvalidJob(
                f"the declared {option} of {self._task} cannot be filled in from these arguments "
                f"without the task's code: give {option} too"
            )
        return codec.peek(filled)
