"""What two processes must agree on before one can use the other's tokens or KV."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass

from kvrelay.core.errors import MismatchError, shorten


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    quantization: str
    backend: str
    tokenizer: str
    kv_layout: str

    @property
    def digest(self) -> str:
        return hashlib.sha256("\0".join(astuple(self)).encode()).hexdigest()[:16]

    def require_same(self, other: "Fingerprint", whose: str) -> None:
        """Raise MismatchError, naming each part in which `other` differs."""
        theirs = asdict(other)
        differences = [
            f"{name} ({shorten(theirs[name])}, not {shorten(ours)})"
            for name, ours in asdict(self).items()
            if theirs[name] != ours
        ]
        if differences:
            raise MismatchError(
                f"{whose} has another model: it differs in {', '.join(differences)}"
            )


def digest_of(parts: Iterable[str]) -> str:
    """One part of a fingerprint, from the texts and checksums that it covers."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
