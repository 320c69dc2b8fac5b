"""Edits to a document before it is checked: old spellings, and the caller's overrides."""

from collections.abc import Mapping
from typing import Any

from distopt.engine.config.reading import copy
from distopt.engine.config.unsupported import is_off
from distopt.engine.config.values import dtype_name

# For the docs and for spelling hints. `modernise` does what each says.
OLD_SPELLINGS = {
    "bfloat16": "`bf16`.",
    "bf16.check_overflow": "`bf16.check_grad_overflow`, which wins if both are set.",
    "fp32_allreduce": '`true` is `"communication_data_type": "fp32"`.',
    "zero_optimization.cpu_offload": '`true` is `"offload_optimizer": {"device": "cpu"}`.',
    **{
        f"zero_optimization.{key}": '`true` is `"offload_param": {"device": "cpu"}`.'
        for key in ("cpu_offload_param", "cpu_offload_params")
    },
    "optimizer.params.max_grad_norm": "`gradient_clipping`, and wins if both are set.",
}
_OFFLOADS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}


def modernise(document: dict[str, Any]) -> None:
    """Rewrite old spellings in place. Doing it twice changes nothing."""
    if "bfloat16" in document:
        old = document.pop("bfloat16")
        if document.setdefault("bf16", old) != old:
            raise ValueError("bfloat16 and bf16 are one section, and they differ. Remove one.")
    if isinstance(bf16 := document.get("bf16"), dict) and "check_overflow" in bf16:
        bf16.setdefault("check_grad_overflow", bf16.pop("check_overflow"))
    if not is_off(document.pop("fp32_allreduce", None)):
        wire = document.get("communication_data_type")
        if not is_off(wire) and dtype_name(wire) != "fp32":
            raise ValueError(
                f"fp32_allreduce is true, but communication_data_type is {wire!r}. Remove one."
            )
        document["communication_data_type"] = "fp32"

    zero = document.get("zero_optimization")
    if isinstance(zero, bool):
        document["zero_optimization"] = {"stage": int(zero)}
    for old_key, key in _OFFLOADS.items():
        if isinstance(zero, dict) and not is_off(zero.pop(old_key, None)):
            offload = zero[key] = zero.get(key) or {}
            if isinstance(offload, dict):
                offload.setdefault("device", "cpu")

    optimizer = document.get("optimizer")
    params = optimizer.get("params") if isinstance(optimizer, dict) else None
    if isinstance(params, dict) and (norm := params.pop("max_grad_norm", None)) is not None:
        document["gradient_clipping"] = norm


def override(document: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Put each value at its dotted path, in place of what is there. None removes the key."""
    if not isinstance(overrides, Mapping):
        raise TypeError(
            'overrides is a dict such as {"optimizer.params.lr": 3e-4}, '
            f"not a {type(overrides).__name__}."
        )
    for path, value in copy(overrides).items():
        *parents, key = keys = _current_path(path).split(".")
        section = document
        for depth, parent in enumerate(parents, 1):
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise ValueError(
                    f"Can't override {path}: {'.'.join(keys[:depth])} is {section!r}, "
                    "which has no keys."
                )
        if value is None and (key in section or parents[-1:] == ["params"]):
            section.pop(key, None)
        else:
            # A None for a key that isn't there stays, so that its spelling is checked.
            section[key] = value
        if (old_key := path.removeprefix("zero_optimization.")) != path and old_key in _OFFLOADS:
            section.pop(_OFFLOADS[old_key], None)
        elif path == "fp32_allreduce":
            document.pop("communication_data_type", None)
        modernise(document)


def _current_path(path: str) -> str:
    first, dot, rest = path.partition(".")
    return "bf16" + dot + rest if first == "bfloat16" else path
