"""The secret that a cluster's services share. Light to import."""

import hashlib
import hmac
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.core.config_files import read_text
from kvrelay.core.errors import KvrelayError

# No flag takes the secret itself, since any user of a host can read its command lines.
SECRET_VARIABLE = "KVRELAY_CLUSTER_SECRET"
MIN_SECRET_CHARACTERS = 16


@dataclass(frozen=True)
class ClusterSecret:
    """`token` is what a call carries: a digest, so that any text is fit for a header."""

    token: str = field(repr=False)

    @classmethod
    def load(cls, file: Path | None) -> "ClusterSecret | None":
        """From the file, or else from the variable."""
        text = read_text(file) if file else os.environ.get(SECRET_VARIABLE)
        if text is None:
            return None
        if len(text := text.strip()) < MIN_SECRET_CHARACTERS:
            raise KvrelayError(
                f"the cluster secret in {file or SECRET_VARIABLE} needs at least "
                f"{MIN_SECRET_CHARACTERS} characters; make one with: openssl rand -hex 32"
            )
        return cls.of(text)

    @classmethod
    def of(cls, text: str) -> "ClusterSecret":
        return cls(hashlib.sha256(os.fsencode(text)).hexdigest())

    def accepts(self, authorization: str | None) -> bool:
        return hmac.compare_digest(os.fsencode(bearer(authorization)), self.token.encode())


def fresh_secret() -> str:
    return secrets.token_hex(32)


def bearer(authorization: str | None) -> str:
    """The KEY of a header's value `Bearer KEY`, or nothing."""
    scheme, _, key = (authorization or "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
