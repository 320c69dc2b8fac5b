"""The journal, in which a save notes each file that it is about to make or to replace."""

import re
from collections import Counter
from pathlib import Path

from distopt.checkpoint import manifest

JOURNAL = ".distopt-journal"
_OUR_NAMES = re.compile(rf"{manifest.SHARD_NAME.pattern}|manifest-[0-9a-f]{{16}}\.tmp".encode())


def shard_name(token: str, rank: int) -> str:
    return f"shard-{token}-{rank:05d}.safetensors"


def draft_name(token: str) -> str:
    return f"manifest-{token}.tmp"


def token_of(name: str) -> str:
    """Of a shard or a draft."""
    return name.partition("-")[2][:16]


def names_in(text: bytes) -> list[str]:
    return [name.decode() for name in _OUR_NAMES.findall(text)]


def noted_in(folder: Path) -> list[str]:
    try:
        return names_in((folder / JOURNAL).read_bytes())
    except FileNotFoundError:
        return []


def only_begun(noted: list[str]) -> set[str]:
    """The files that a save was about to make, and that no later one has found in a manifest."""
    counts = Counter(noted)
    return {name for name in counts if counts[name] == 1 and draft_name(token_of(name)) in counts}
