"""From a config, a hostfile or a text on disk to a string."""

import json
import os
import re


def read_bytes(path: str | os.PathLike[str], megabytes: int) -> bytes:
    """Reads no more than the limit, so also a pipe without end is refused."""
    most = megabytes * 2**20
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > most or len(data := file.read(most + 1)) > most:
            raise ValueError(f"larger than {megabytes} MB")
    return data


def decode(data: bytes, encoding: str | None = None, errors: str = "strict") -> str:
    """The text with plain newlines, and without a byte order mark or DOS's end-of-file mark.

    Without ``encoding`` it is UTF-8, UTF-16 or UTF-32, as ``json.loads`` tells them apart.
    """
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {encoding.removesuffix('-sig')} text") from None
    # Without the lookbehind, a long run of carriage returns takes quadratic time.
    text = re.sub("(?<!\r)\r+\n", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    return text.replace("\r", "\n")
