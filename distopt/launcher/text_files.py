"""From the bytes of a config, a hostfile or a text to a string."""

import json
import re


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
    return re.sub("\r*\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
