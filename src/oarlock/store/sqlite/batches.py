"""Reading and starting many jobs in few statements.

Each statement gives one row of JSON, because every row fetched has to wait for the GIL anew.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from oarlock.model.claims import INLINE_ARGUMENT_BYTES, Claim
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.dialect import BETWEEN, decode_claims
from oarlock.store.database.operation import Op, query

_decode = msgspec.json.Decoder().decode


def json_rows(statement: str, /, **parameters: Any) -> Op[list[Any]]:
    """The rows of a statement that aggregates them into one JSON array."""
    found: list[Any] = _decode((yield query(statement, **parameters))[0][0])
    return found


def read_ranges(
    statement: str, ranges: Iterable[tuple[int, Any]], **parameters: Any
) -> Op[dict[int, list[Any]]]:
    """The first rows of several ranges of an index, each given as (depth, what identifies it), by its number.

    A `limit` cannot depend on the outer row, so ranges are read together with others of about their depth.
    The statement gets `:ranges` as (number, identity) and `:depth`, and gives rows that sort in the index's
    order after the range's number.
    """
    depths, alike = [], defaultdict(list)
    for number, (depth, identity) in enumerate(ranges):
        depths.append(depth)
        if depth > 0:
            alike[depth.bit_length()].append((number, identity))
    found = defaultdict(list)
    for batch in alike.values():
        deepest = max(depths[number] for number, _ in batch)
        for row in (yield from json_rows(statement, ranges=batch, depth=deepest, **parameters)):
            found[row[0]].append(row)
    return {number: sorted(rows)[: depths[number]] for number, rows in found.items()}


def start_jobs(lease: int, moment: float, statement: str, /, rank: int, **parameters: Any) -> Op[list[Claim]]:
    """Mark the jobs that a statement of `claim_columns` reads as running. `rank` is that of most of them."""
    [(ids, due, arguments, headers)] = yield query(
        statement, rank=rank, inline_bytes=INLINE_ARGUMENT_BYTES, **parameters
    )
    if ids == "[]":
        return []
    if not (yield query("hold_lease", lease=lease)):
        raise DatabaseUnavailable(f"lease {lease} has lapsed")
    yield query("mark_running", lease=lease, ids=ids, now=moment)
    unusual = {claim.id: claim for claim in decode_claims(f"[{headers or ''}]")}
    claims = []
    for job_id, microseconds, args in zip(_decode(ids), _decode(due), arguments.split(BETWEEN), strict=True):
        claim = unusual.get(job_id) or Claim(job_id, 1, 1, rank, microseconds / 1e6, 0)
        claim.args = args
        claims.append(claim)
    return claims


def start_chosen(lease: int, moment: float, sources: dict[int, int], rank: int) -> Op[list[Claim]]:
    """Mark jobs as running, in the order of `sources`, which has each one's `Claim.source` by its id."""
    started = yield from start_jobs(lease, moment, "read_chosen", rank=rank, ids=list(sources))
    by_id = {claim.id: claim for claim in started}
    for job_id, source in sources.items():
        by_id[job_id].source = source
    return [by_id[job_id] for job_id in sources]
