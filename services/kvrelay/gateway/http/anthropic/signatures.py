"""A thinking block's signature, which clients send back unread. It carries a hidden thought."""

import base64

from kvrelay.core.errors import InvalidRequestError

# Also the whole signature of a thought that is shown: clients drop a block that has none.
_PREFIX = "kvrelay:"


def signature_of(hidden_thought: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Nothing, for another server's signature."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequestError("a thinking block's signature has been changed") from None
