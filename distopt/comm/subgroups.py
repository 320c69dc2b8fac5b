"""Cuts a process group into smaller ones.

Ranks meet in a new group only if torch gives it the same name on each. A group that all ranks make
is named by ``group_count``. One that only its members make is named by a hash of them and a salt:
the number of groups that a rank belongs to up to torch 2.13, and ``group_count`` from 2.14.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from distopt.comm.communicator import Communicator
from distopt.comm.control import connect
from distopt.comm.loopback import gloo_on_loopback

# Counts down, so that our names are never those of the user's groups.
_last_count = 0


def split_group(
    group: "dist.ProcessGroup | None", label: Hashable, doing: str
) -> "dist.ProcessGroup | None":
    """The group of those ranks that pass the same ``label``. Collective, over ``group`` alone."""
    global _last_count
    with _group_count(0) as count:
        # Equal on two ranks if the part of the salt that we can't set is.
        salt = dist.distributed_c10d._hash_ranks_to_str([])
    mine = (label, salt, count, _last_count)
    shares = Communicator(group, doing).check_ranks(doing, share=mine)
    labels, salts, counts, last_counts = zip(*shares, strict=True)
    if group is None or len(set(labels)) == 1:
        return group
    parts: dict[Hashable, list[int]] = {}
    for rank, theirs in enumerate(labels):
        parts.setdefault(theirs, []).append(dist.get_global_rank(group, rank))
    interface = gloo_on_loopback(connect(group, doing).is_on_one_host)
    if group.size() == dist.get_world_size() and len(set(counts)) == 1:
        with interface:
            return {key: dist.new_group(ranks) for key, ranks in parts.items()}[label]
    if len(set(zip(labels, salts, strict=True))) > len(parts):
        raise RuntimeError(
            f"{doing} can't make subgroups of process_group, because its ranks belong to different "
            "numbers of groups. Give each the same number first, with `new_group([rank])`."
        )
    _last_count = min(last_counts) - 1
    with interface, _group_count(_last_count):
        return dist.new_group(parts[label], use_local_synchronization=True)


@contextmanager
def _group_count(count: int) -> Iterator[int]:
    """Set torch's counter for a while, and give its own value.

    From 2.14 a group that only some ranks make advances it on those, and then the next group that
    all ranks make would hang.
    """
    state = dist.distributed_c10d._world
    own, state.group_count = state.group_count, count
    try:
        yield own
    finally:
        state.group_count = own
