"""The errors that kvrelay raises on purpose. Each message names the cause in one line."""


class KvrelayError(Exception):
    """The base of every expected failure."""


class InvalidRequestError(KvrelayError, ValueError):
    """The input is wrong, and sending it again cannot help."""


class PromptTooLongError(InvalidRequestError):
    """The prompt is too long. An agent can shorten its history and try again."""


class ModelError(KvrelayError):
    """A model cannot be found, read or run: missing files, or an unsupported architecture."""


class BundleError(ModelError):
    """A bundle is incomplete, damaged or from a newer release."""


class MismatchError(KvrelayError):
    """Two parties have different models, so one cannot use the other's tokens or KV."""


class DamagedKVError(KvrelayError):
    """Relayed or stored KV is incomplete or fails its checksum."""


class NotFoundError(KvrelayError):
    """A context or stored response has expired, was lost or never existed."""


class OverloadedError(KvrelayError):
    """A bounded queue is full. The same request may succeed later."""


class PreemptedError(KvrelayError):
    """The sequence gave its blocks to an older one, and can be resubmitted with its tokens."""


class UnavailableError(KvrelayError):
    """A service is down, draining or unreachable."""


class StuckError(UnavailableError):
    """A worker's engine hung in a step that was working on this request."""


class ComputeError(KvrelayError):
    """One request could not be computed, for example because its logits are NaN."""


def shorten(value: object, limit: int = 60) -> str:
    """Quote a user's value for an error message: escaped, and short however long it was."""
    if isinstance(value, str | bytes):
        value = value[: limit + 1]
    text = ascii(value)
    return text if len(text) <= limit else text[:limit] + "..."


def one_line(error: Exception) -> str:
    """Another library's error as one short, printable line, though it may quote a file."""
    is_missing = isinstance(error, KeyError) and " " not in str(error)
    words = f"{'no ' * is_missing}{error}".split()
    return "".join(filter(str.isprintable, " ".join(words)[:300])) or type(error).__name__
