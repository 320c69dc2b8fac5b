"""The lines of a hostfile or of a file of variables, however it was saved."""

from dataclasses import dataclass
from pathlib import Path

from distopt.launcher.text_files import decode, read_bytes

_MAX_MB = 1
_QUOTED_AT_MOST = 100


@dataclass(frozen=True)
class Line:
    file: Path
    number: int
    text: str

    def error(self, advice: str) -> ValueError:
        shown = self.text[:_QUOTED_AT_MOST] + "..." * (len(self.text) > _QUOTED_AT_MOST)
        return ValueError(f"Line {self.number} of {str(self.file)!r} is {shown!r}. {advice}")


def read_lines(file: Path) -> list[Line]:
    """Every line that is neither blank nor a comment, without the spaces around it."""
    try:
        data = read_bytes(file, _MAX_MB)
    except ValueError as error:
        raise ValueError(f"{str(file)!r} is {error}, which is the limit. Check the path.") from None
    try:
        # Bytes that are not UTF-8 do no harm in a comment, and reach a variable as they are.
        text = decode(data, errors="surrogateescape")
    except ValueError as error:
        raise ValueError(f"{str(file)!r} is not a text file: {error}. Save it as UTF-8.") from None
    # Files that were joined with `cat` have a byte order mark each.
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return [
        Line(file, number, line)
        for number, line in enumerate(lines, start=1)
        if line and not line.startswith("#")
    ]
