"""Job ids as the protocol's UUIDs, and lease tokens."""

import hashlib
import hmac
import re

from oarlock.model.checks import MAX_ID
from oarlock.server.errors import HttpError

_UUID = re.compile(r"00000000-([0-7][0-9a-f]{3})-8000-8000-([0-9a-f]{12})")
_DECIMAL = re.compile(r"[0-9]{1,19}")
_TOKEN = re.compile(r"([0-9]{1,10})\.[0-9a-f]{32}")


def to_uuid(number: int) -> str:
    """A version 8 UUID that holds the id's top 16 bits in its second group and the rest in its last."""
    return f"00000000-{number >> 48:04x}-8000-8000-{number & 0xFFFF_FFFF_FFFF:012x}"


def parse_id(text: str) -> int | None:
    """The id in a UUID, or in decimal as the library and SQL give it."""
    if match := _UUID.fullmatch(text.lower()):
        return int(match[1] + match[2], 16)
    return int(text) if _DECIMAL.fullmatch(text) and int(text) <= MAX_ID else None


def id_in_path(text: str, what: str = "job") -> int:
    if (number := parse_id(text)) is None:
        raise HttpError(404, f"no such {what}")
    return number


class LeaseTokens:
    """A token is a claim number, signed with the job's id, so any server can check it without storage."""

    def __init__(self, secret: str) -> None:
        self._key = secret.encode()

    def issue(self, job_id: int, claim: int) -> str:
        signature = hashlib.blake2b(b"%d %d" % (job_id, claim), key=self._key, digest_size=16)
        return f"{claim}.{signature.hexdigest()}"

    def claim_number(self, job_id: int, token: str) -> int | None:
        match = _TOKEN.fullmatch(token)
        if match and hmac.compare_digest(token, self.issue(job_id, int(match[1]))):
            return int(match[1])
        return None
