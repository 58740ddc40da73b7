"""What two processes must agree on before one can use the other's tokens or KV."""

import hashlib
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
            f"{name} ({shorten(theirs[name], 40)}, not {shorten(ours, 40)})"
            for name, ours in asdict(self).items()
            if theirs[name] != ours
        ]
        if differences:
            raise MismatchError(
                f"{whose} has another model: it differs in {', '.join(differences)}"
            )
