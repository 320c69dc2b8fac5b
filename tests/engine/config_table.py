"""Writes the tables of keys in docs/config.md from the code. Run it as a module."""

import json
from pathlib import Path

from distopt.engine.config import Config, unsupported
from distopt.engine.config.editing import OLD_SPELLINGS
from distopt.engine.config.sorting import honoured

PAGE = Path(__file__).parents[2] / "docs" / "config.md"
MARK = "<!-- `python -m tests.engine.config_table` writes the rest of this page. -->"


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def grouped(cells_by_key):
    """One row for the keys that have the same cells."""
    rows = {}
    for key, cells in cells_by_key.items():
        rows.setdefault(cells, []).append(f"`{key.replace(unsupported.ZERO, 'z.')}`")
    return [(", ".join(keys), *cells) for cells, keys in rows.items()]


def default_of(field):
    is_unset = field.is_required() or field.default in (None, {})
    return "" if is_unset else f"`{json.dumps(field.default)}`"


def tables():
    used = [
        row
        for key, field in honoured(Config)
        for row in grouped({key: (default_of(field), field.description)})
    ]
    old = {key: (meaning,) for key, meaning in OLD_SPELLINGS.items()}
    skipped = {key: (why,) for key, why in unsupported.SKIPPED.items()}
    refused = {key: (fate.off, fate.why) for key, fate in unsupported.REFUSED.items()}
    refused |= dict.fromkeys(unsupported.NVME_KEYS, ("not `nvme`", unsupported.NVME))
    return "\n".join(
        [
            table("Honoured", ["key", "default", "meaning"], used),
            table("Honoured under an old spelling", ["key", "today"], grouped(old)),
            table("Skipped", ["keys", "why"], grouped(skipped)),
            table("Refused", ["keys", "accepted if", "why, or what to use"], grouped(refused)),
        ]
    )


def page():
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARK)
    return f"{prose}{MARK}\n\n{tables()}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
