"""What differs between the databases: how statements are spelled, and the few hot procedures."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import msgspec

from oarlock.model.claims import Claim, LabelFilter, LaneReport, LaneRequest, PlainClaims, Scan, Scope, Stream
from oarlock.model.errors import InvalidJob
from oarlock.model.records import Spec
from oarlock.model.secrets.encryption import Keyring
from oarlock.store.database.encoding import NarrowEncoding
from oarlock.store.database.query import Op, Topic
from oarlock.store.database.statements import Statement, read_statements, writes

# Separates the arguments of a batch, which travel unparsed so that one job's cannot spoil the rest.
# It cannot occur in JSON text.
BETWEEN = "\x1e"

decode_claims = msgspec.json.Decoder(list[Claim]).decode


def refused_append(spec: Spec, *, too_large: bool) -> InvalidJob:
    return InvalidJob(
        f"appending would take a waiting job's arguments over the limit of {spec.max_bytes:,} bytes"
        if too_large
        else "append would drop the items of the waiting job: give a list, "
        "and the same append and encrypt as that job"
    )


@cache
def _sources(package: str) -> Mapping[str, str]:
    shared = [folder for folder in files("oarlock.store").iterdir() if folder.is_dir()]
    return read_statements(*shared) | read_statements(files(package) / "sql")


class Dialect(ABC):
    name: str
    package: str
    # Whether a hot procedure is a single statement, and so atomic with no transaction around it.
    atomic_procedures: bool
    # Goes before each migration, to set whatever its SQL relies on.
    script_preamble = ""
    # Set once a connection has shown that the database cannot hold all of Unicode.
    encoding: NarrowEncoding | None = None

    def __init__(self, schema: str, macros: dict[str, str]) -> None:
        self.schema = schema
        self._macros = macros
        self.sources = _sources(self.package)
        self.statement = lru_cache(maxsize=1024)(self._compile)
        self.keyring = Keyring()
        self.on_events: Callable[[list[Any]], None] = lambda events: None

    def _compile(self, name_or_text: str) -> Statement:
        source = name_or_text if " " in name_or_text else self.sources[name_or_text]
        while "{@" in source:
            source = re.sub(r"\{@(\w+)\}", lambda match: "\n" + self.sources[match[1]], source)
        return Statement(self.expand(source), writes=writes(source))

    def expand(self, source: str) -> str:
        source = re.sub(r"\{([a-z_]+)\}", lambda m: self._macros.get(m[1], self.object_name(m[1])), source)
        source = re.sub(r"\bin (bigint|text)\[(:\w+)\]", lambda m: self.membership(m[2], m[1]), source)
        return re.sub(
            r"\brows\((:\w+) as\s([^)]+)\)",
            lambda m: self.table_of(m[1], [field.split(None, 1) for field in m[2].split(",")]),
            source,
        )

    @abstractmethod
    def object_name(self, name: str) -> str: ...

    @abstractmethod
    def membership(self, parameter: str, kind: str) -> str: ...

    @abstractmethod
    def table_of(self, parameter: str, columns: list[list[str]]) -> str: ...

    @abstractmethod
    def notify(self, topic: Topic) -> Op[None]: ...

    def put(self, jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
        """Enqueue jobs, applying their keys. Gives each one's id and whether it is new, in order."""
        if self.keyring.ids or any(spec.meta and '"encrypt":' in spec.meta for spec, _ in jobs):
            jobs = [self.keyring.encrypt_job(*job) for job in jobs]
        return self.insert(jobs)

    @abstractmethod
    def insert(self, jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
        """The database's own part of `put`. Jobs that need encrypting have been encrypted."""

    @abstractmethod
    def scan(self, since: float, scope: Scope | None, labels: LabelFilter) -> Op[Scan]:
        """Look for work, passing over timers and hints older than `since`. Streams need a `scope`."""

    @abstractmethod
    def claim_plain(self, lease: int, streams: list[Stream], count: int) -> Op[PlainClaims]:
        """Claim the first jobs of the streams, by priority and then due time."""

    @abstractmethod
    def claim_from_lanes(
        self, request: LaneRequest, streams: list[Stream], labels: LabelFilter
    ) -> Op[tuple[float, list[Claim], LaneReport]]:
        """Claim from the open lanes of one queue, within their limits. Gives the database's time first."""

    @abstractmethod
    def wake_limits(self, since: float, count: int) -> Op[bool]:
        """Act on up to `count` due hints about limits, and say whether there were that many."""

    @abstractmethod
    def archive(
        self, jobs: Sequence[tuple[int, int, str]], state: str, reason: str | None, *, completing: bool
    ) -> Op[list[int]]:
        """Move jobs, given as (id, claim number, result or error), to the history. Gives the ids moved.

        With `completing` it moves only running jobs that are not being cancelled and that keep a record. It
        then also frees their keys and limits, and tells their parents.
        """
