"""Checks of the numbers that a user passes, and the name that a misspelt one was meant to be."""

import difflib
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import Tensor

# difflib takes quadratic time, and no name is longer.
_LONGEST_NAME = 100


def number(name: str, value: Any, *, least: float = 0.0) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r:.80}. Pass a number.")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}. Pass a finite number.")
    if value < least:
        raise ValueError(f"{name} is {value}. It must be at least {least:g}.")
    return float(value)


def count(name: str, value: Any, *, least: int = 0) -> int:
    """JSON files write whole numbers as ``1e3`` too."""
    if not number(name, value, least=least).is_integer():
        raise ValueError(f"{name} is {value}. Pass a whole number.")
    return int(value)


def switch(name: str, value: Any) -> bool:
    """The string "false" would count as true."""
    if value not in (True, False):
        raise TypeError(f"{name} is {value!r:.80}. Pass True or False.")
    return bool(value)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """In any letter case. ``cutoff`` is how alike they must be, from 0 to 1."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:_LONGEST_NAME], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None
