"""Images arrive inside the request, as base64 or data URLs. The server never fetches one."""

import binascii

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f"
# Base64 adds a third, and line breaks and escapes a little more.
_MAX_URL_CHARACTERS = 2 * limits.MAX_IMAGE_BYTES


def decode_data_url(url: str, name: str) -> bytes:
    """The file in `url`. Its media type is ignored, because formats are detected from the bytes."""
    _check_length(url, name)
    header, comma, payload = url.lstrip().partition(",")
    if not comma or header[:5].lower() != "data:":
        raise InvalidRequestError(
            f"{name} must be a data URL (data:image/png;base64,...), since the server fetches "
            f"nothing; got {shorten(url)}"
        )
    if not header.rstrip().lower().endswith("base64") or not payload.isascii():
        raise InvalidRequestError(f"{name} must be a base64 data URL; got {shorten(url)}")
    return decode_base64(payload, name)


def decode_base64(payload: str, name: str) -> bytes:
    """An image's file. The base64 may be wrapped, unpadded, URL-safe or percent-escaped."""
    _check_length(payload, name)
    encoded = _unescape(payload).translate(_URL_SAFE_TO_STANDARD, _WHITESPACE).rstrip(b"=")
    if (size := len(encoded) * 3 // 4) > limits.MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"{name} has {size} bytes; the limit is {limits.MAX_IMAGE_BYTES}")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"{name} is not valid base64: {error}") from None


def _check_length(text: str, name: str) -> None:
    if len(text) > _MAX_URL_CHARACTERS:
        raise InvalidRequestError(f"{name} is over the limit of {limits.MAX_IMAGE_BYTES} bytes")


def _unescape(payload: str) -> bytes:
    """Undo the escapes that quoting gives base64. urllib would take seconds over millions."""
    encoded = payload.encode(errors="replace")
    if b"%" in encoded:
        for byte in b"+/=" + _WHITESPACE:
            for escape in {b"%%%02x" % byte, b"%%%02X" % byte}:
                encoded = encoded.replace(escape, bytes([byte]))
    return encoded
