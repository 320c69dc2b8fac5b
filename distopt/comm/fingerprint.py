"""The handshake: ranks compare a short record before they act together.

Invariant: a collective only ever follows a handshake in which every rank named the same call. So
ranks that have gone different ways all raise here, and none hangs or mixes unrelated tensors.
"""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from distopt.comm.control import EVERY_RANK, ControlChannel, name_ranks
from distopt.comm.spans import span


class Topic(NamedTuple):
    """Something that must be the same on every rank, and what to do when it isn't."""

    subject: str
    fix: str


#: Values that must be equal on every rank, by ``repr``. Only their hash travels, unless it differs.
Fingerprint = Mapping[Topic, object]


class _Record(NamedTuple):
    phase: str
    caller: int
    collectives: int
    digest: bytes
    error: tuple[type[Exception], str] | None
    share: Any


def handshake(
    channel: ControlChannel,
    phase: str,
    caller: int,
    advice: str,
    same: Fingerprint,
    share: Any,
    error: Exception | None,
) -> list[Any]:
    """See ``Communicator.check_ranks``."""
    digest = hashlib.blake2b(repr(list(same.values())).encode(), digest_size=16).digest()
    objection = None if error is None else (_builtin_type(error), str(error))
    mine = pickle.dumps((phase, caller, channel.collectives, digest, objection, share))
    with span("meet"):
        messages = channel.exchange(mine, phase)
    if error is not None:
        raise error
    if messages.count(mine) == channel.size:
        return [share] * channel.size

    records = [_Record(*pickle.loads(message)) for message in messages]
    for rank, record in enumerate(records):
        if record.error is not None:
            kind, message = record.error
            raise kind(f"On rank {rank}: {message}")
    _check_in_step(channel, records, advice)
    if any(record.digest != digest for record in records):
        details = channel.exchange(pickle.dumps(dict(same)), phase)
        raise RuntimeError(_first_difference(list(map(pickle.loads, details)), phase))
    return [record.share for record in records]


def _check_in_step(channel: ControlChannel, records: list[_Record], advice: str) -> None:
    places = [record.phase for record in records]
    if len(set(places)) == 1:
        places = [f"{record.phase} of optimizer {record.caller}" for record in records]
    if len(set(places)) > 1:
        raise RuntimeError(
            f"The ranks are at different calls: {_by_rank(places)}. {EVERY_RANK} {advice}"
        )
    if len({record.collectives for record in records}) > 1:
        raise channel.fail(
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


def _first_difference(by_rank: list[dict[Topic, Any]], phase: str) -> str:
    topics = dict.fromkeys(topic for same in by_rank for topic in same)
    topic = next(t for t in topics if len({repr(same.get(t)) for same in by_rank}) > 1)
    values = [same.get(topic, {}) for same in by_rank]
    detail = ""
    if all(isinstance(value, dict) for value in values):
        detail = ": the order differs"
        for key in dict.fromkeys(key for value in values for key in value):
            shown = [str(value.get(key, "missing")) for value in values]
            if len(set(shown)) > 1:
                detail = f": {key} is {_by_rank(shown)}"
                break
    return f"At {phase}, the ranks differ in {topic.subject}{detail}. {topic.fix}"
