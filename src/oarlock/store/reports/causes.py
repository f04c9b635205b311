"""The cause of a job's last error: where it was raised, its type, and its message without ids."""

import hashlib
import re
from typing import Self

from oarlock.model.secrets.encryption import Keyring
from oarlock.store.database.operation import Op, dialect
from oarlock.store.jobs import remote_leases

ANY = "*"
# Only this much of a message tells causes apart.
MAX_READ = 500
MAX_COMPARED = 200

# Each lookbehind anchors a match at the start of a word, which keeps the search linear.
_VARYING = re.compile(
    r"""(?P<status>\b(?i:http|status|code|errno|error)[ =:'"]{1,3}[0-9]{1,3}\b(?![.-][0-9]))
    | (?<![\w.+-]) [\w.+-]* [0-9@] (?:[\w.@+-]*\w)?  # a number, UUID, hash, date or email address
    | (?<!\w) [a-z]+_ (?=[a-z]*[A-Z]) [A-Za-z]{10,}\b  # such as cus_NffrFeUfNV""",
    re.VERBOSE,
)
_FRAME = re.compile(r'File "([^"\n]{1,500})", line [0-9]+, in (\S+)')


def pattern_of(message: str) -> str:
    """The message, with `ANY` for each id. A status code is kept, as it says what went wrong."""
    return _VARYING.sub(lambda match: match["status"] or ANY, message[:MAX_READ])[:MAX_COMPARED]


def place_of(traceback: str | None) -> str:
    """The function and file of the last frame. Its line and folder are left out, as deploys change them."""
    frame = _FRAME.match(traceback, max(traceback.rfind('File "'), 0)) if traceback else None
    return f"{frame[2]} ({frame[1].rpartition('/')[2]})" if frame else ""


def contains(error: str | None, wanted: str) -> bool:
    """In any case. `ANY` in `wanted` stands for any text."""
    text, start = (error or "").casefold(), 0
    for part in wanted.casefold().split(ANY):
        if (start := text.find(part, start)) < 0:
            return False
        start += len(part)
    return bool(error)


class CauseReader:
    """Reads `cause_columns`: a job's error and traceback, and its meta if they are encrypted."""

    def __init__(self, keyring: Keyring, key: str) -> None:
        self._keyring = keyring
        self._key = key.encode()

    @classmethod
    def load(cls) -> Op[Self]:
        return cls((yield from dialect()).keyring, (yield from remote_leases.secret("dashboard")))

    def error(self, error: str | None, meta: str | None) -> str:
        return self._keyring.cipher(meta, for_display=True).decrypt_text(error) or ""

    def fingerprint(self, error: str | None, meta: str | None, traceback: str | None) -> str:
        """It goes in addresses. It is keyed, so that it cannot confirm a guess at a secret in the message."""
        kind, _, message = self.error(error, meta).partition(": ")
        cause = "\n".join([kind, place_of(self.error(traceback, meta)), pattern_of(message)])
        return hashlib.blake2b(cause.encode(errors="replace"), key=self._key, digest_size=6).hexdigest()
