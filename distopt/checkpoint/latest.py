"""The file ``latest``, which names the newest of the checkpoints in an engine's folder."""

import os
from contextlib import suppress
from pathlib import Path, PurePath

from distopt.checkpoint import manifest
from distopt.checkpoint.folder import replacing

LATEST = "latest"
#: How the folder of each part of a split model begins.
PART = "mp_rank_"
# From the start of a folder's first save until there is a ``latest``: its parts and its tag.
_FIRST = ".distopt-first-tag"
_LONGEST_TAG = 4096


def checked_name(what: str, name: object) -> str:
    """As text, if that names something inside a folder."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else str(name)
    path = PurePath(text)
    is_plain = text.isprintable() and text == text.strip()
    if not (is_plain and path.parts) or path.anchor or ".." in path.parts:
        raise ValueError(
            f"{what} is {text!r:.200}. It must be a name inside the folder: not empty or absolute, "
            "with no '..', no line break, and no space at either end."
        )
    return text


def count_parts(folder: Path) -> int:
    return sum((part / manifest.NAME).exists() for part in folder.glob(f"{PART}*"))


def read_latest(folder: Path) -> str | None:
    """A first save counts once it is whole, also if a kill has kept it from writing the file."""
    # In this order, because that save writes the one before it deletes the other.
    first, is_whole = _first_save(folder)
    if (text := _read(folder / LATEST)) is None:
        return first if is_whole else None
    return checked_name(f"The tag in {str(folder / LATEST)!r}", text)


def unfinished_tag(folder: Path) -> str | None:
    """That of a first save which hasn't written all its parts."""
    first, is_whole = _first_save(folder)
    return None if is_whole else first


def announce_latest(folder: Path, tag: str, parts: int) -> None:
    """Before the save. It tells a kill in a first save from a ``latest`` that has been lost."""
    if not (folder / LATEST).exists() and not _first_save(folder)[1]:
        with replacing(folder / _FIRST) as draft:
            draft.write_text(f"{parts} {PurePath(tag).as_posix()}", encoding="utf-8")


def write_latest(folder: Path, tag: str) -> None:
    with replacing(folder / LATEST) as draft:
        draft.write_text(tag, encoding="utf-8")
    (folder / _FIRST).unlink(missing_ok=True)


def _first_save(folder: Path) -> tuple[str | None, bool]:
    parts, _, tag = (_read(folder / _FIRST) or "").partition(" ")
    if not tag:
        return None, False
    saved = folder / checked_name(f"The tag in {str(folder / _FIRST)!r}", tag)
    return tag, (saved / manifest.NAME).exists() or str(count_parts(saved)) == parts


def _read(path: Path) -> str | None:
    with (
        suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError),
        open(path, encoding="utf-8-sig", errors="replace") as file,
    ):
        return file.read(_LONGEST_TAG).strip()
    return None
