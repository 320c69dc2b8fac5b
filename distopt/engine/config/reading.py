"""From a path, a dict or parsed arguments to a plain dict that we own."""

import json
import os
from collections.abc import Mapping
from typing import Any

from distopt.launcher.text_files import decode, read_bytes

MAX_MB = 1
MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, as no config is"


class _Pairs(list[tuple[str, Any]]):
    """A JSON object before its keys are known to differ."""


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def read(source: object) -> tuple[dict[str, Any], str]:
    """The document, and what to call it in a message."""
    if not isinstance(source, Mapping | str | os.PathLike):
        source = _from_arguments(source)
    name = "the config" if isinstance(source, Mapping) else f"the config {os.fspath(source)}"
    try:
        document = copy(source if isinstance(source, Mapping) else _parse(source))
    except ValueError as error:
        raise ValueError(f"Can't read {name}: {error}.") from None
    if not isinstance(document, dict):
        raise ValueError(f"Can't read {name}: it must be one JSON object, in {{braces}}.")
    return document, name


def copy(value: Any, path: str = "", depth: int = 1) -> Any:
    """A copy in dicts and lists, so that the caller's own are never changed."""
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if not isinstance(value, Mapping | _Pairs):
        return [copy(item, path, depth + 1) for item in value]
    section = {}
    for key, item in value.items() if isinstance(value, Mapping) else value:
        if key in section:
            raise ValueError(f"the key {join(path, key)} appears twice. Remove one")
        section[str(key)] = copy(item, join(path, key), depth + 1)
    return section


def _from_arguments(args: object) -> Mapping[str, Any] | str | os.PathLike[str]:
    # Hugging Face's scripts keep the path in --deepspeed, which DeepSpeed's use as a switch.
    for name in ("deepspeed_config", "deepscale_config", "deepspeed"):
        source = getattr(args, name, None)
        if isinstance(source, Mapping | str | os.PathLike):
            return source
    if args is None or hasattr(args, "deepspeed_config"):
        raise ValueError(
            "There is no config. Pass a path or a dict as config=, or run the script with "
            "--deepspeed_config FILE."
        )
    raise TypeError(
        "A config is a path, a dict, a Config, or parsed arguments with a deepspeed_config, "
        f"and this {type(args).__name__} is none of them."
    )


def _parse(path: str | os.PathLike[str]) -> Any:
    if isinstance(path, str) and path.lstrip().startswith("{") and not os.path.exists(path):
        raise ValueError("that is JSON text, not a path. Pass json.loads(text)")
    try:
        data = read_bytes(os.path.expanduser(path), MAX_MB)
    except ValueError as error:
        raise ValueError(f"it is {error}, as no config is. Check the path") from None
    try:
        text = decode(data)
    except ValueError as error:
        raise ValueError(f"{error}. Save it as UTF-8") from None
    try:
        return json.loads(text, object_pairs_hook=_Pairs)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from None
        near = error.doc[error.pos - error.colno + 1 :].partition("\n")[0]
        near = near[max(0, error.colno - 40) : error.colno + 40].strip()
        raise ValueError(
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}): {near!r}. "
            "JSON has only double quotes, no comments, and no comma before a closing bracket"
        ) from None
