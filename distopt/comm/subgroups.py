"""Cuts a process group into smaller ones."""

from collections.abc import Hashable

import torch.distributed as dist

from distopt.comm.agreement import Agreement
from distopt.comm.peers import connect


def split_group(
    group: "dist.ProcessGroup | None", label: Hashable, doing: str
) -> "dist.ProcessGroup | None":
    """The group of those ranks that pass the same ``label``. Collective, over ``group`` alone."""
    made = len(dist.distributed_c10d._world.pg_names)
    shares = Agreement(connect(group, doing), advice="").reach(doing, share=(label, made))
    if group is None or len({label for label, _ in shares}) == 1:
        return group
    parts: dict[Hashable, list[int]] = {}
    for rank, (theirs, _) in enumerate(shares):
        parts.setdefault(theirs, []).append(dist.get_global_rank(group, rank))
    if group.size() == dist.get_world_size():
        return {key: dist.new_group(ranks) for key, ranks in parts.items()}[label]
    # Here torch names a group by how many its maker has, and ranks with other names never meet.
    if len(set(shares)) > len(parts):
        raise RuntimeError(
            f"{doing} can't make subgroups of process_group, because its ranks belong to different "
            "numbers of groups. Give each the same number first, with `new_group([rank])`."
        )
    return dist.new_group(parts[label], use_local_synchronization=True)
