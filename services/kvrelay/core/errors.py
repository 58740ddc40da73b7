"""The errors that kvrelay raises on purpose. Each message names the cause in one line."""


class KvrelayError(Exception):
    """The base of every expected failure."""


class InvalidRequestError(KvrelayError, ValueError):
    """The input is wrong, and sending it again cannot help."""


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit, and a shorter history would. An agent can compact it and go on."""


class ModelError(KvrelayError):
    """A model cannot be found, read or run: missing files, or an unsupported architecture."""


class BundleError(ModelError):
    """A bundle is incomplete, damaged or from a newer release."""


class MismatchError(KvrelayError):
    """Two parties have different models, so one cannot use the other's tokens or KV."""


class DamagedKVError(KvrelayError):
    """Relayed or stored KV is incomplete or fails its checksum."""


class NotFoundError(KvrelayError):
    """A context has expired, was lost or never was. It can be built again from its inputs."""


class OverloadedError(KvrelayError):
    """A bounded queue is full. The same request may succeed later."""


class PreemptedError(KvrelayError):
    """The sequence gave its blocks to an older one, and can be resubmitted with its tokens."""


class UnavailableError(KvrelayError):
    """A service is down, draining or unreachable."""


class StuckError(UnavailableError):
    """A worker's engine hung in a step that was working on this request."""


class ComputeError(KvrelayError):
    """This request alone could not be computed, as when its logits are not numbers."""


def shorten(value: object, limit: int = 60) -> str:
    """Quote a user's value for an error message: escaped, and short however long it was."""
    if isinstance(value, str | bytes):
        value = value[: limit + 1]
    text = ascii(value)
    return text if len(text) <= limit else text[:limit] + "..."
