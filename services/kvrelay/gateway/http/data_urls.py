"""Images arrive inside the request, as data URLs. The server never fetches one."""

import binascii
from urllib.parse import unquote_to_bytes

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f"
_ESCAPE_BLOCK = 1 << 16


def decode_data_url(url: str, name: str) -> bytes:
    """The file in `url`. Its media type is ignored, because formats are detected from the bytes.

    The base64 may be wrapped, unpadded, URL-safe or percent-escaped.
    """
    header, comma, payload = url.lstrip().partition(",")
    if not comma or header[:5].lower() != "data:":
        raise InvalidRequestError(
            f"{name} must be a data URL (data:image/png;base64,...), since the server fetches "
            f"nothing; got {shorten(url)}"
        )
    if not header.rstrip().lower().endswith("base64") or not payload.isascii():
        raise InvalidRequestError(f"{name} must be a base64 data URL; got {shorten(url)}")
    encoded = _unescape(payload).translate(_URL_SAFE_TO_STANDARD, _WHITESPACE).rstrip(b"=")
    if (size := len(encoded) * 3 // 4) > limits.MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"{name} has {size} bytes; the limit is {limits.MAX_IMAGE_BYTES}")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"{name} is not valid base64: {error}") from None


def _unescape(payload: str) -> bytes:
    """Undo percent escapes a block at a time, since urllib makes an object of each one."""
    blocks, start = [], 0
    while start < len(payload):
        end = start + _ESCAPE_BLOCK
        if (cut_escape := payload.find("%", end - 2, end)) >= 0:
            end = cut_escape
        blocks.append(unquote_to_bytes(payload[start:end]))
        start = end
    return b"".join(blocks)
