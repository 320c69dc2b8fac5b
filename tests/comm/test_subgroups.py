"""Ranks find each other in a new group only if torch gives it the same name on each."""

import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.comm.subgroups import split_group
from tests.launcher.support import PATIENCE

pytestmark = pytest.mark.slow

# From 2.14 a group's name depends on the calls of new_group, and not on the groups that a rank has.
NAMES_COUNT_CALLS = torch.__version__ >= "2.14"


def launch(fn):
    return distopt.launch(fn, world_size=4, device="cpu", timeout=PATIENCE)


def members(group):
    """Those who really take part in a collective."""
    marks = torch.eye(distopt.world_size())[distopt.rank()]
    dist.all_reduce(marks, group=group)
    return marks.nonzero().flatten().tolist()


def pair_and_one(trio):
    try:
        return members(split_group(trio, distopt.rank() // 2, "the test"))
    except RuntimeError as error:
        return "refused" if "different numbers of groups" in str(error) else str(error)


def test_a_subgroup_splits_twice_and_the_world_can_still_make_groups():
    def run():
        trio = dist.new_group([0, 1, 2])
        found = [pair_and_one(trio) for _ in range(2)] if distopt.rank() < 3 else []
        return found, members(dist.new_group())

    parts = [[[0, 1]] * 2, [[0, 1]] * 2, [[2]] * 2, []]
    assert launch(run) == [(part, [0, 1, 2, 3]) for part in parts]


def test_ranks_with_different_histories_meet_or_are_told_why_not():
    def run():
        rank, trio = distopt.rank(), dist.new_group([0, 1, 2])
        # More groups on rank 0, after as many calls.
        dist.new_group([0])
        found = [pair_and_one(trio)] if rank < 3 else []
        # The error's advice.
        dist.new_group([1])
        found += [pair_and_one(trio)] if rank < 3 else []
        # As many groups, after more calls on rank 0.
        if rank == 0:
            dist.destroy_process_group(dist.new_group([0], use_local_synchronization=True))
        found += [pair_and_one(trio)] if rank < 3 else []
        return found, members(split_group(dist.group.WORLD, rank // 2, "the test"))

    first = [[0, 1], [0, 1], [2]] if NAMES_COUNT_CALLS else ["refused"] * 3
    assert launch(run) == [
        ([first[0], [0, 1], [0, 1]], [0, 1]),
        ([first[1], [0, 1], [0, 1]], [0, 1]),
        ([first[2], [2], [2]], [2, 3]),
        ([], [2, 3]),
    ]
