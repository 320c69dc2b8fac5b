"""Every transport gives what torch's own collectives give."""

import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.comm.choice import choose_transport
from distopt.comm.communicator import Communicator
from tests import transports
from tests.ranks import Cases

case = Cases(3)


def build():
    comm = Communicator(dist.group.WORLD, "a test")
    comm.transport(distopt.device())
    return comm


def numbers(rank, dtype=torch.float32):
    return (torch.arange(24, device=distopt.device()) + 24 * rank).to(dtype)


@case(name=transports.NAMES, dtype=[torch.float32, torch.complex64, torch.int16])
def test_the_collectives(name, dtype):
    rank, by_rank = distopt.rank(), [numbers(each, dtype) for each in range(3)]
    with transports.using(name):
        comm = build()
        gathered, broadcast = numbers(rank, dtype), numbers(rank, dtype)
        # Rank r sends r + d elements to rank d.
        counts = [rank + other for other in range(3)]
        incoming = torch.empty_like(gathered[: sum(counts)])
        outgoing = numbers(rank, dtype)[: sum(counts)]
        handles = [
            comm.all_gather(gathered, "other"),
            comm.broadcast(broadcast, 2),
            comm.all_to_all(outgoing, counts, incoming, counts, "other"),
        ]
        reduced, summed = numbers(rank, dtype), numbers(rank, dtype)
        shard, terms = torch.empty_like(reduced[:8]), numbers(rank, dtype)
        if dtype != torch.int16:
            handles += [
                comm.reduce_scatter(reduced),
                comm.all_reduce(summed),
                comm.reduce_scatter_into(
                    shard, lambda at, part: part.copy_(terms[at:][: len(part)])
                ),
            ]
        for handle in handles * 2:
            handle.wait()

    assert torch.equal(gathered, torch.cat([by_rank[r].view(3, -1)[r] for r in range(3)]))
    assert torch.equal(broadcast, by_rank[2])
    parts = [by_rank[r][: 3 * r + 3].split([r, r + 1, r + 2])[rank] for r in range(3)]
    assert torch.equal(incoming, torch.cat(parts))
    if dtype != torch.int16:
        assert torch.equal(summed, sum(by_rank))
        assert torch.equal(reduced.view(3, -1)[rank], summed.view(3, -1)[rank])
        # These sums divide by 3.
        assert torch.equal(shard, (sum(by_rank) / 3).view(3, -1)[rank])


@case()
def test_the_strict_transport_catches_an_early_read_and_an_early_write():
    with transports.using("strict"):
        comm, full = build(), numbers(0)
    handle = comm.all_gather(full, "other")
    assert full.isnan().sum() == 16
    comm.own_part(full).add_(1)
    with pytest.raises(AssertionError, match="changed before wait"):
        handle.wait()


@case(size=[0, 1000, 100_000])
def test_a_record_carries_messages_of_any_length(size):
    shares = build().check_ranks("a test", share="x" * size * distopt.rank())
    assert shares == ["x" * size * rank for rank in range(3)]


@pytest.mark.parametrize(
    ("backends", "device", "forced", "expected"),
    [
        ("cpu:gloo,cuda:nccl", "cuda:1", "", "native"),
        ("cuda:nccl", "cuda:0", "", "native"),
        ("cpu:gloo,cuda:nccl", "cpu", "", "shm"),
        ("cpu:gloo,cuda:gloo", "cuda:0", "", "gloo"),
        ("cuda:nccl", "cpu", "", "shm"),
        ("cuda:nccl", "cpu", "native", "shm"),
        ("cuda:nccl", "cuda:0", "gloo", "gloo"),
    ],
)
def test_the_choice_of_transport(backends, device, forced, expected, monkeypatch):
    monkeypatch.setenv("DISTOPT_TRANSPORT", forced)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    assert choose_transport(object(), torch.device(device)) == expected
