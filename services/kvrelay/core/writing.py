"""Names the file in a failure to write it, which the system's own error leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def writing_to(path: Path, *library_errors: type[Exception]) -> Iterator[None]:
    """`library_errors` are what a native writer raises in place of OSError."""
    errors: tuple[type[Exception], ...] = (OSError, *library_errors)
    try:
        yield
    except errors as error:
        cause = getattr(error, "strerror", None) or error
        named = OSError(f"cannot write {path}: {cause}; make room there, or choose another place")
        named.errno = getattr(error, "errno", None)
        raise named from error


def write_file(path: Path, data: bytes) -> None:
    with writing_to(path):
        path.write_bytes(data)
