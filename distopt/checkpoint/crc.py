"""zlib's CRC-32, in a fraction of zlib's time.

A CRC is the remainder of a division by one polynomial, so the message may first be reduced by any
multiple of that. ``x**91639 + x**41678 + 1`` is one, and so is its eighth power, whose terms lie
whole bytes apart. Dividing by it takes two XORs a byte, and leaves 91,639 bytes for zlib.
"""

import zlib

import numpy as np

_FAR = 91639
_NEAR = _FAR - 41678
_ONES = 0xFFFFFFFF


def crc32(data: memoryview) -> int:
    """Equal to ``zlib.crc32(data)``."""
    if len(data) < 2 * _FAR:
        return zlib.crc32(data)
    message = np.frombuffer(data, np.uint8)
    end = len(message) - _FAR
    # Long division in place: the quotient takes the places before `end`, the remainder the rest.
    work = message.copy()
    work[:4] ^= 0xFF  # zlib's starting value
    for start in range(0, end, _NEAR):
        quotient = work[start : min(start + _NEAR, end)]
        for distance in (_NEAR, _FAR):
            target = work[start + distance : start + distance + len(quotient)]
            np.bitwise_xor(target, quotient, out=target)
    return zlib.crc32(work[end:].data, _ONES)
