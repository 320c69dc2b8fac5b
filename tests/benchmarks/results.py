"""The benchmark's figures in a JSON file, by part and by system. Partial runs add to it."""

import json
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

from distopt.comm.devices import available_devices
from tests.benchmarks.parts import MODEL, count, sized


def conditions(options):
    """What two runs must share for their figures to stand in one table."""
    model, device = sized(MODEL, options), available_devices(options.device)[0]
    return {
        "hardware": _processor() if device.type == "cpu" else torch.cuda.get_device_name(device),
        "device": device.type,
        "torch": torch.__version__,
        "ranks": options.ranks,
        "threads": os.environ.get("OMP_NUM_THREADS", "1"),
        "parameters": count(model)["parameters"],
        "tokens": options.rows * model.context,
        "malloc": options.malloc,
    }


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def begin(options):
    """Start the file, or see that it was made under the same conditions."""
    results, now = load(options.results), conditions(options)
    before = results.setdefault("conditions", now)
    if changes := [f"{key} was {before.get(key)}" for key in now if before.get(key) != now[key]]:
        sys.exit(
            f"{options.results} holds figures from other conditions: {', '.join(changes)}. "
            "Delete it, or name another file with --results."
        )
    if any(name.startswith("deepspeed") for name in options.systems):
        results["deepspeed"] = metadata.version("deepspeed")
    _save(options.results, results)


def add(path, part, system, figures):
    results = load(path)
    results.setdefault(part, {}).setdefault(system, {}).update(figures)
    _save(path, results)


def _save(path, results):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def _processor():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"
