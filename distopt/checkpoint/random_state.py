"""The state of this rank's global random number generators, as a plain value."""

import random
from typing import Any

import numpy as np
import torch

from distopt.comm import world


def get_random_state() -> dict[str, Any]:
    version, words, spare = random.getstate()
    device = world.device()
    return {
        # An array goes into the shard. A list for each rank would fill the manifest.
        "python": (version, np.array(words, np.int64), spare),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    """A generator that only one of the two runs has is passed over."""
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and world.device().type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], world.device())
