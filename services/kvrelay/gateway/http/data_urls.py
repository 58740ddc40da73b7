"""Files arrive inside the request, as base64 or data URLs. The server never fetches one."""

import binascii
import urllib.parse

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f"


def decode_data_url(url: str, name: str, limit: int = limits.MAX_IMAGE_BYTES) -> bytes:
    """The file in `url`. Only text may come without base64."""
    _check_length(url, name, limit)
    header, comma, payload = url.lstrip().partition(",")
    if not comma or header[:5].lower() != "data:":
        raise InvalidRequestError(
            f"{name} must be a data URL (data:image/png;base64,...), since the server fetches "
            f"nothing; got {shorten(url)}"
        )
    if header.rstrip().lower().endswith("base64") and payload.isascii():
        return decode_base64(payload, name, limit)
    if header.lower().startswith("data:text/") and "base64" not in header.lower():
        return urllib.parse.unquote_to_bytes(payload)
    raise InvalidRequestError(f"{name} must be a base64 data URL; got {shorten(url)}")


def media_type_in(url: str) -> str:
    """With its parameters, such as a charset. Empty if `url` is no data URL."""
    header = url[:256].lstrip().partition(",")[0]
    return header[5:] or "application/octet-stream" if header[:5].lower() == "data:" else ""


def decode_base64(payload: str, name: str, limit: int = limits.MAX_IMAGE_BYTES) -> bytes:
    """The base64 may be wrapped, unpadded, URL-safe or percent-escaped."""
    _check_length(payload, name, limit)
    encoded = _unescape(payload).translate(_URL_SAFE_TO_STANDARD, _WHITESPACE).rstrip(b"=")
    if (size := len(encoded) * 3 // 4) > limit:
        raise InvalidRequestError(f"{name} has {size} bytes; the limit is {limit}")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"{name} is not valid base64: {error}") from None


def _check_length(text: str, name: str, limit: int) -> None:
    if len(text) > 2 * limit:  # base64 adds a third, and line breaks and escapes a little more
        raise InvalidRequestError(f"{name} is over the limit of {limit} bytes")


def _unescape(payload: str) -> bytes:
    """Undo the escapes that quoting gives base64. urllib would take seconds over millions."""
    encoded = payload.encode(errors="replace")
    if b"%" in encoded:
        for byte in b"+/=" + _WHITESPACE:
            for escape in {b"%%%02x" % byte, b"%%%02X" % byte}:
                encoded = encoded.replace(escape, bytes([byte]))
    return encoded
