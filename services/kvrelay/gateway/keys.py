"""API keys: who may use the gateway."""

import hashlib
import hmac
from collections.abc import Iterable
from pathlib import Path

from kvrelay.core.errors import KvrelayError


class ApiKeys:
    """The accepted keys. With none, everyone is let in."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._digests = [_digest(key) for key in keys]

    @classmethod
    def load(cls, file: Path | None, listed: str | None) -> "ApiKeys":
        """Take keys from a file, one a line, and from a comma-separated list.

        A source that is given and holds no key is an error: it would leave the gateway open.
        """
        keys: list[str] = []
        if file is not None:
            try:
                lines = file.read_text(encoding="utf-8-sig").splitlines()
            except (OSError, UnicodeError) as error:
                cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
                raise KvrelayError(f"cannot read the API key file {file}: {cause}") from None
            keys += _checked(lines, f"the API key file {file}")
        if listed is not None:
            keys += _checked(listed.split(","), "KVRELAY_API_KEYS")
        return cls(keys)

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def accepts(self, authorization: str | None) -> bool:
        """Check the value of an `authorization` header, which should be `Bearer KEY`."""
        if not self._digests:
            return True
        scheme, _, key = (authorization or "").partition(" ")
        # Digests are all of one length, and every one is compared, so timing reveals nothing.
        offered = _digest(key.strip())
        matches = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
        return scheme.lower() == "bearer" and matches > 0


def _checked(entries: list[str], source: str) -> list[str]:
    keys = [entry.strip() for entry in entries if entry.strip()]
    if not keys:
        raise KvrelayError(f"{source} holds no key")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise KvrelayError(f"{source} holds a key that is not printable ASCII, as headers must be")
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
