"""Markdown tables, and their places in a page of the docs."""

import sys


def table(caption, titles, rows):
    if not rows:
        return ""
    lines = [["", *titles], ["---"] * (1 + len(titles)), *rows]
    return caption + "\n\n" + "\n".join(map(row, lines))


def row(cells):
    return f"| {' | '.join('' if cell is None else str(cell) for cell in cells)} |"


def marks(name):
    return f"<!-- {name} -->", f"<!-- end of {name} -->"


def fill(page, name, text):
    """Replace what stands between the two marks of ``name``."""
    start, end = marks(name)
    before, _, rest = (page.read_text() if page.is_file() else "").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        sys.exit(f"{page} has no place for the tables. Give it the lines {start} and {end}.")
    page.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}")
