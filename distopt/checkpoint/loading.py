"""``load``: every rank checks all that it is going to read, and only then is anything changed."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from distopt.checkpoint.models import Apply, plan_model_load
from distopt.checkpoint.ranks import Ranks
from distopt.checkpoint.reader import Reader
from distopt.checkpoint.states import plan_optimizer_load
from distopt.checkpoint.things import Things, as_path
from distopt.checkpoint.values import show
from distopt.comm.control import name_ranks

_KINDS = {
    "model": "a model",
    "optimizer": "an optimizer",
    "object": "an object with a state dict",
    "value": "a plain value",
}


@dataclass
class _Plan:
    """All that a load is going to do.

    Attributes:
        values: The plain values.
        states: The objects' state dicts.
        reads: They fill the optimizers and this rank's part of the weights.
        finishes: They run when the weights are whole.
    """

    values: dict[str, Any] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    reads: list[Apply] = field(default_factory=list)
    finishes: list[Apply] = field(default_factory=list)


def load(
    path: str | os.PathLike[str],
    things: Mapping[str, Any],
    *,
    process_group: "dist.ProcessGroup | None" = None,
    collective: bool = True,
) -> dict[str, Any]:
    """Fill the objects in ``things`` from a checkpoint, and return its plain values by name.

    Every rank calls it, after building the model, the optimizer and the scheduler. The number of
    ranks, the stage and the precision need not be those of the run that saved.

    Args:
        path: A folder that :func:`save` wrote.
        things: Any of the objects that were saved, under the same names.
        process_group: The ranks that load together. By default all.
        collective: False for a rank that acts alone, with things that are not sharded.

    Raises:
        FileNotFoundError: If there is no checkpoint, and for no other reason.
        ValueError: If the checkpoint is damaged, or doesn't fit. No object has then changed.

    Example:
        >>> import tempfile, torch, distopt
        >>> things = {"model": torch.nn.Linear(4, 2)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for _ in range(3):
        ...         try:
        ...             runs = distopt.load(folder, things)["runs"]
        ...         except FileNotFoundError:
        ...             runs = 0
        ...         distopt.save(folder, {**things, "runs": runs + 1})
        >>> runs
        2
    """
    ranks = Ranks("load()", process_group, collective)
    folder = ranks.each("", lambda: as_path("path", path))
    sorted_things = Things(ranks, things)
    with _open(ranks, folder) as reader:
        plan = ranks.each("checking", lambda: _plan(reader, sorted_things))
        _warn_of_left_out(reader)
        with _objects_loaded(ranks, things, plan.states):
            ranks.each("reading", lambda: _run(plan.reads))
    for weights in sorted_things.weights:
        weights.write(sorted_things.loaded)
        weights.after_load()
    for _, sharded in sorted(sorted_things.sharded.items()):
        sharded.after_load(ranks.call)
    ranks.each("finishing", lambda: _run(plan.finishes))
    return plan.values


def _open(ranks: Ranks, folder: Path) -> Reader:
    def find() -> Reader | FileNotFoundError:
        try:
            return Reader(folder, ranks.rank, ranks.size)
        except FileNotFoundError as absence:
            return absence

    found = ranks.each("opening", find)
    seen = ranks.share("comparing", lambda: found.checksum if isinstance(found, Reader) else None)
    if others := [rank for rank, checksum in enumerate(seen) if checksum != seen[0]]:
        raise RuntimeError(
            f"In {str(folder)!r}, rank 0 and {name_ranks(others)} don't see the same checkpoint. "
            "Pass every rank the same folder, on a file system that all hosts share."
        )
    if isinstance(found, FileNotFoundError):
        raise found
    return found


def _plan(reader: Reader, things: Things) -> _Plan:
    plan = _Plan()
    reader.check_files()
    for name, kind in things.kinds.items():
        _check_kind(reader, name, kind, things.given[name])
    # The models are checked first, because a misfit shows best there. They are changed last,
    # because an optimizer that we don't know may yet refuse its state.
    models = [plan_model_load(reader, things, name) for name in things.of_kind("model")]
    for name in things.of_kind("optimizer"):
        plan.reads += plan_optimizer_load(reader, things, name)
    plan.reads += [read for read, _ in models]
    plan.finishes += [finish for _, finish in models]
    for name, entry in reader.things.items():
        is_object = things.kinds.get(name) == "object"
        if not is_object and entry["kind"] != "value":
            continue
        if reader.has_mine(entry["value"]):
            found = plan.states if is_object else plan.values
            found[name] = reader.value(reader.mine(entry["value"]))
        else:
            reader.left_out.append(show((name,)))
    return plan


def _run(steps: list[Apply]) -> None:
    for step in steps:
        step()


def _check_kind(reader: Reader, name: str, kind: str, thing: object) -> None:
    saved = reader.things[name]["kind"] if name in reader.things else None
    if saved is None and kind != "value":
        raise ValueError(
            f"The checkpoint in {str(reader.folder)!r} has no {name!r}. It has "
            f"{', '.join(map(repr, reader.things)) or 'nothing'}."
        )
    if saved not in (None, kind):
        raise ValueError(
            f"{show((name,))} is {_KINDS[kind]}, and was saved as {_KINDS[saved]}. Pass the same "
            "kind of thing, or leave it out: load() returns all plain values."
        )
    if kind == "object" and not hasattr(thing, "load_state_dict"):
        raise ValueError(f"{show((name,))} has no load_state_dict(). Give it one, or leave it out.")


def _warn_of_left_out(reader: Reader) -> None:
    if reader.left_out:
        warnings.warn(
            f"load() has left out {', '.join(dict.fromkeys(reader.left_out))}. That differed "
            f"between the {reader.saved_on} ranks that saved it, and has no place on these "
            f"{reader.size}.",
            stacklevel=3,
        )


@contextmanager
def _objects_loaded(
    ranks: Ranks, things: Mapping[str, Any], states: dict[str, Any]
) -> Iterator[None]:
    """Only an object can tell whether its state fits.

    If one refuses, or an optimizer does in the block, all get their own back.
    """

    def load_all() -> None:
        for name in sorted(states):
            # A fresh object may have no state to give yet.
            with suppress(Exception):
                undo.callback(_put_back, things[name], copy.deepcopy(things[name].state_dict()))
            try:
                things[name].load_state_dict(states.pop(name))
            except Exception as error:
                raise ValueError(f"{show((name,))} refused its saved state: {error}") from error

    with ExitStack() as undo:
        ranks.each("loading objects", load_all)
        yield
        undo.pop_all()


def _put_back(thing: Any, state: object) -> None:
    with suppress(Exception):
        thing.load_state_dict(state)
