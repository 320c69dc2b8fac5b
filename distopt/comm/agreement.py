"""Ranks compare notes before they act together.

Invariant: a collective only ever follows a record in which every rank named the same phase. So
ranks that have gone different ways all raise here, and none hangs or mixes unrelated tensors.
"""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from distopt.comm.peers import EVERY_RANK, Peers, name_ranks
from distopt.comm.spans import span


class Topic(NamedTuple):
    """Something that must be the same on every rank, and what to do when it isn't."""

    subject: str
    fix: str


Claims = Mapping[Topic, object]

_HOW_TO_KEEP_STEP = (
    "A rank without data can run any batch through `optimizer.backward(loss, weight=0)`. At "
    "stage 3 a forward is such a call too, except inside `with optimizer.gathered():`."
)


class _Record(NamedTuple):
    phase: str
    speaker: int
    collectives: int
    digest: bytes
    error: tuple[type[Exception], str] | None
    share: Any


class Agreement:
    """One object's records, such as one optimizer's. Every rank builds it at the same point."""

    def __init__(self, peers: Peers, advice: str = _HOW_TO_KEEP_STEP) -> None:
        self.peers = peers
        self._advice = advice
        self._speaker = next(peers.serial_numbers)

    def reach(
        self,
        phase: str,
        *,
        same: Claims | None = None,
        share: Any = None,
        error: Exception | None = None,
    ) -> list[Any]:
        """Meet the other ranks, and return what each of them shares.

        Args:
            phase: The user's call that brought this rank here, such as ``"step()"``.
            same: Values that must be equal on every rank, by ``repr``. Where they are dicts, an
                error names the first key that differs.
            share: A small picklable value for the other ranks.
            error: This rank's objection. If any rank has one, all raise it.
        """
        if self.peers.size == 1:
            if error is not None:
                raise error
            return [share]
        same = same or {}
        digest = hashlib.blake2b(repr(list(same.values())).encode(), digest_size=16).digest()
        objection = None if error is None else (_builtin_type(error), str(error))
        mine = (phase, self._speaker, self.peers.collectives, digest, objection, share)
        records = [_Record(*fields) for fields in self._exchange(mine, phase)]

        if error is not None:
            raise error
        for rank, record in enumerate(records):
            if record.error is not None:
                kind, message = record.error
                raise kind(f"On rank {rank}: {message}")
        self._check_in_step(records)
        if any(record.digest != digest for record in records):
            raise RuntimeError(_first_difference(self._exchange(dict(same), phase), phase))
        return [record.share for record in records]

    @contextmanager
    def checking(self, phase: str) -> Iterator[dict[Topic, object]]:
        """Run local checks that may raise, then meet. The block fills in what must be the same."""
        same: dict[Topic, object] = {}
        try:
            yield same
        except Exception as error:
            self.reach(phase, error=error)
            raise
        self.reach(phase, same=same)

    def _exchange(self, value: object, phase: str) -> list[Any]:
        with span("meet"):
            return [pickle.loads(data) for data in self.peers.exchange(pickle.dumps(value), phase)]

    def _check_in_step(self, records: list[_Record]) -> None:
        places = [record.phase for record in records]
        if len(set(places)) == 1:
            places = [f"{record.phase} of optimizer {record.speaker}" for record in records]
        if len(set(places)) > 1:
            raise RuntimeError(
                f"The ranks are at different calls: {_by_rank(places)}. {EVERY_RANK} {self._advice}"
            )
        if len({record.collectives for record in records}) > 1:
            raise self.peers.fail(
                f"The ranks reached {records[0].phase} after different numbers of collectives, "
                "because a call failed halfway on some of them. Restart the job."
            )


def _builtin_type(error: Exception) -> type[Exception]:
    return next((k for k in (TypeError, ValueError) if isinstance(error, k)), RuntimeError)


def _by_rank(values: list[str]) -> str:
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return "; ".join(f"{value} on {name_ranks(who)}" for value, who in list(ranks.items())[:4])


def _first_difference(claims: list[dict[Topic, Any]], phase: str) -> str:
    topics = dict.fromkeys(topic for claim in claims for topic in claim)
    topic = next(t for t in topics if len({repr(claim.get(t)) for claim in claims}) > 1)
    values = [claim.get(topic, {}) for claim in claims]
    detail = ""
    if all(isinstance(value, dict) for value in values):
        detail = ": the order differs"
        for key in dict.fromkeys(key for value in values for key in value):
            shown = [str(value.get(key, "missing")) for value in values]
            if len(set(shown)) > 1:
                detail = f": {key} is {_by_rank(shown)}"
                break
    return f"At {phase}, the ranks differ in {topic.subject}{detail}. {topic.fix}"
