"""ICC profiles, written from the published primaries."""

import struct

import numpy as np

# XYZ under D50 of each space's red, green and blue.
SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
PROPHOTO = [(0.7977, 0.2880, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)]
DISPLAY_P3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
_D50 = (0.9642, 1.0, 0.8249)


def srgb_red_in(primaries, gamma):
    linear = np.linalg.solve(np.transpose(primaries), SRGB[0])
    return tuple(round(255 * max(value, 0) ** (1 / gamma)) for value in linear)


def rgb_profile(primaries, gamma):
    tags = {}
    for channel, primary in zip("rgb", primaries, strict=True):
        tags |= {f"{channel}XYZ": _xyz(primary), f"{channel}TRC": _curve(gamma)}
    return _profile(b"mntrRGB XYZ ", tags)


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {"kTRC": _curve(gamma)})


def colourless_cmyk_profile():
    """A press whose cyan, magenta and yellow inks all print L* 50, which is 119 in sRGB."""
    ramp, identity = bytes(range(256)), _fixed(1, 0, 0, 0, 1, 0, 0, 0, 1)
    corners = b"".join(bytes([0 if n & 1 else 128 if n else 255, 128, 128]) for n in range(16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    return _profile(b"prtrCMYKLab ", {"A2B0": table})


def _fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def _xyz(values):
    return b"XYZ " + bytes(4) + _fixed(*values)


def _curve(gamma):
    return b"curv" + struct.pack(">IIHH", 0, 1, round(gamma * 256), 0)


def _profile(kind, tags):
    tags = {"wtpt": _xyz(_D50), **tags}
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, body in tags.items():
        table += name.encode() + struct.pack(">II", start + len(data), len(body))
        data += body
    header = struct.pack(">III", start + len(data), 0, 0x02100000) + kind + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + _fixed(*_D50)).ljust(128, b"\0") + table + data
