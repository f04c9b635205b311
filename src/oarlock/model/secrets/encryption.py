"""Encrypting a job's data. All of one job's data has one key, whose id is in the job's `meta` and `flow`.

A ciphertext is a *token*, `$enc:KEY_ID:BASE64`, which holds a nonce and the output of AES-256-GCM. Text is
stored as its token, a JSON value as its token in quotes, and arguments as `{"$encrypted": TOKEN}`.
"""

import base64
import hmac
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from oarlock.model import codec, job_meta
from oarlock.model.errors import ConfigurationError
from oarlock.model.limits import with_encryption_key
from oarlock.model.records import Spec

T = TypeVar("T", str, str | None)

MIN_SECRET_LENGTH = 32
UNREADABLE = "[encrypted]"
TOKEN = re.compile(r"\$enc:([0-9a-f]{8}):([\w=-]+)")
_ARGUMENTS = "$encrypted"
_NONCE_BYTES = 12


def is_unreadable(args: object) -> bool:
    """Whether these are arguments as a reader without their key is shown them."""
    return isinstance(args, dict) and args.get(_ARGUMENTS) == UNREADABLE


class MissingKey(ConfigurationError):
    def __init__(self, key_id: str) -> None:
        super().__init__(f"the data is encrypted with the key {key_id}, which is not among this app's keys")


class Keyring:
    """The first key encrypts new jobs. With `by_default` it encrypts all that do not say otherwise."""

    def __init__(self, secrets: Sequence[str] = (), *, by_default: bool = False) -> None:
        if isinstance(secrets, str) or any(
            not isinstance(secret, str) or len(secret) < MIN_SECRET_LENGTH for secret in secrets
        ):
            raise ConfigurationError(
                f"encryption keys must be a list of secrets of {MIN_SECRET_LENGTH} characters or more"
            )
        self.secrets = list(secrets)
        self.by_default = by_default
        self._keys = {_derive(secret, b"id").hex()[:8]: _Key(secret) for secret in secrets}
        self.ids = list(self._keys)
        if by_default:
            self.current()

    def current(self) -> str:
        if not self.ids:
            raise ConfigurationError(
                "encrypt needs a key: give App encryption_keys, or set OARLOCK_ENCRYPTION_KEYS"
            )
        return self.ids[0]

    def cipher(self, meta: str | None, *, for_display: bool = False) -> "Cipher":
        """For the job that has this meta. One `for_display` shows UNREADABLE where it lacks the key."""
        key_id = job_meta.read(meta).get("encrypted") if meta and '"encrypted":' in meta else None
        return Cipher(self, key_id, for_display) if key_id else NO_CIPHER

    def wants(self, spec: Spec) -> bool:
        """Whether a new job is to be encrypted, and is not yet."""
        notes = job_meta.read(spec.meta) if spec.meta and '"encrypt' in spec.meta else {}
        return "encrypted" not in notes and bool(notes.get("encrypt", self.by_default))

    def can_read(self, stored: str) -> bool:
        return all(token[1] in self._keys for token in TOKEN.finditer(stored))

    def encrypt_job(self, spec: Spec, args: str, *, repeatably: bool = False) -> tuple[Spec, str]:
        """`repeatably` gives the same ciphertext each time, so that two declarations can be compared."""
        if not self.wants(spec):
            return spec, args
        key_id = self.current()
        meta = job_meta.changed(spec.meta, encrypt=None, encrypted=key_id)
        spec = msgspec.structs.replace(spec, meta=meta, flow=with_encryption_key(spec.flow, key_id))
        return spec, Cipher(self, key_id).encrypt_args(args, spec.append, repeatably=repeatably)

    def reencrypted(self, stored: T) -> T:
        """The text with every token in it encrypted anew with the current key."""
        if stored is None:
            return stored
        return TOKEN.sub(lambda token: self.encrypt(self.current(), self.decrypt(token[0])), stored)

    def encrypt(self, key_id: str, text: str, *, repeatably: bool = False) -> str:
        key, data = self._key(key_id), text.encode()
        nonce = (
            hmac.digest(key.for_nonces, data, "sha256")[:_NONCE_BYTES]
            if repeatably
            else os.urandom(_NONCE_BYTES)
        )
        return (
            f"$enc:{key_id}:{base64.urlsafe_b64encode(nonce + key.aead.encrypt(nonce, data, None)).decode()}"
        )

    def decrypt(self, token: str) -> str:
        from cryptography.exceptions import InvalidTag

        _, key_id, encoded = token.split(":")
        aead = self._key(key_id).aead
        with suppress(InvalidTag, ValueError):
            data = base64.urlsafe_b64decode(encoded)
            return str(aead.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None).decode())
        raise ConfigurationError(f"data that was encrypted with the key {key_id} has been altered")

    def _key(self, key_id: str) -> "_Key":
        if key_id not in self._keys:
            raise MissingKey(key_id)
        return self._keys[key_id]


class _Key:
    def __init__(self, secret: str) -> None:
        try:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise ConfigurationError("encryption keys need Oarlock's 'encryption' extra") from None
        self.aead: Any = AESGCM(_derive(secret, b"data"))
        self.for_nonces = _derive(secret, b"nonces")


def _derive(secret: str, purpose: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"oarlock " + purpose, "sha256")


class Cipher:
    """Encrypts and decrypts one job's data. For a job that is not encrypted, it changes nothing."""

    def __init__(self, keyring: Keyring, key_id: str | None, for_display: bool = False) -> None:
        self._keyring = keyring
        self._for_display = for_display
        self.key_id = key_id
        self.has_key = key_id is None or key_id in keyring.ids

    def encrypt_text(self, text: T) -> T:
        return self._keyring.encrypt(self.key_id, text) if self.key_id and text else text

    def encrypt_value(self, stored: T) -> T:
        return f'"{self.encrypt_text(stored)}"' if self.key_id and stored and stored != "null" else stored

    def encrypt_args(self, args: str, append: str | None = None, *, repeatably: bool = False) -> str:
        """The items of the list `append` are encrypted one by one, so that SQL can join two lists."""
        if not (key_id := self.key_id):
            return args

        def token(text: str) -> str:
            return self._keyring.encrypt(key_id, text, repeatably=repeatably)

        lists = {}
        if append and bytes((fields := codec.load_fields(args)).get(append, b"")).startswith(b"["):
            items = msgspec.json.decode(fields.pop(append), type=list[msgspec.Raw])
            args, lists = codec.encode(fields), {append: [token(bytes(item).decode()) for item in items]}
        return codec.encode({_ARGUMENTS: token(args), **lists})

    def decrypt_text(self, stored: T) -> T:
        if not self.key_id or stored is None:
            return stored
        return TOKEN.sub(lambda token: self._decrypt(token[0], UNREADABLE), stored)

    def decrypt_value(self, stored: T) -> T:
        if not self.key_id or stored is None or not TOKEN.fullmatch(stored[1:-1]):
            return stored
        return self._decrypt(stored[1:-1], f'"{UNREADABLE}"')

    def decrypt_args(self, stored: str) -> str:
        """Fields beside the token, such as a schedule's `_cron`, are kept."""
        if not self.key_id or _ARGUMENTS not in (fields := codec.peek(stored)):
            return stored
        args = self._decrypt(fields.pop(_ARGUMENTS), codec.encode({_ARGUMENTS: UNREADABLE}))
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = [msgspec.Raw(self.decrypt_value(codec.encode(item))) for item in value]
        return codec.encode(codec.load_fields(args) | fields) if fields else args

    def _decrypt(self, token: str, instead: str) -> str:
        try:
            return self._keyring.decrypt(token)
        except ConfigurationError:
            if self._for_display:
                return instead
            raise


NO_CIPHER = Cipher(Keyring(), None)
