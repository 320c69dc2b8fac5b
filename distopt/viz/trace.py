"""What one rank did during a few steps, small enough to return from ``launch``."""

import gzip
import json
import os
import tempfile
from pathlib import Path
from typing import Self

import torch

from distopt.comm.spans import COLLECTIVES
from distopt.viz import events
from distopt.viz.events import WORK, Span

KINDS = (*COLLECTIVES, "barrier")


class Trace:
    """Runs torch's profiler for the length of a ``with`` block. :func:`timeline` draws it.

    Take a step or two before it: the first ones allocate, and learn the order of the layers.

    Attributes:
        host: The process's spans in order, each with a ``name``, and a ``start`` and an ``end``
            in seconds. See :meth:`spans` for the names.
        gpu: The same for the GPU's kernels. Empty on the CPU.

    Example:
        >>> with Trace() as trace:
        ...     torch.nn.Linear(4, 1)(torch.ones(4)).backward()
        >>> trace.spans("forward")[-1].end <= trace.spans("backward")[0].start
        True
    """

    def __init__(self) -> None:
        self.host: list[Span] = []
        self.gpu: list[Span] = []

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that the profiler's ``export_chrome_trace`` wrote, plain or gzipped."""
        trace, data = cls(), Path(path).read_bytes()
        try:
            document = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
            trace.host, trace.gpu = events.read(document)
        except (ValueError, KeyError, TypeError, EOFError) as error:
            raise ValueError(
                f"{path} is no whole trace of torch's profiler. Write one with "
                "export_chrome_trace, or record with `with viz.Trace() as trace`."
            ) from error
        return trace

    def spans(self, name: str) -> list[Span]:
        """The host's spans of one name, in order.

        Args:
            name: A kind of work, which comes in many short spans: ``"forward"``, ``"backward"``,
                ``"update"``, ``"wait"`` (for other ranks) or ``"other"`` (such as packing buckets,
                and all under ``no_grad``). Or a kind of collective, each of which is one span:
                ``"reduce"``, ``"all_reduce"``, ``"gather"``, ``"all_to_all"``, ``"broadcast"``
                or ``"barrier"``. One of ours lasts until the rank has taken its result, which may
                be long after that arrived.
        """
        if name not in (*WORK, *KINDS):
            raise ValueError(f"name is {name!r}. Pass one of {', '.join((*WORK, *KINDS))}.")
        return [span for span in self.host if span.name == name]

    def __enter__(self) -> Self:
        if torch.autograd._profiler_enabled():
            raise RuntimeError(
                "A profiler is already running, and torch allows only one. Start the Trace "
                "outside it, or draw that profiler's own file with viz.timeline."
            )
        # Or the profiler prints a line as it starts and stops, on every rank.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._profiler = torch.profiler.profile()
        self._profiler.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        profiler = self._profiler
        del self._profiler  # it can't be pickled
        profiler.stop()
        if error_type is None:
            with tempfile.TemporaryDirectory(prefix="distopt-") as folder:
                path = os.path.join(folder, "trace.json")
                profiler.export_chrome_trace(path)
                loaded = self.load(path)
            self.host, self.gpu = loaded.host, loaded.gpu

    def __repr__(self) -> str:
        counts = [f"{len(spans)} {kind}" for kind in KINDS if (spans := self.spans(kind))]
        return f"<Trace with {', '.join(counts) or 'no collectives'}>"
