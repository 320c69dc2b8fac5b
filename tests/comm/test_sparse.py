import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.comm.communicator import Communicator
from distopt.comm.sparse import sum_rows
from tests import transports
from tests.ranks import Cases

case = Cases(world_size=3)


def drawn(rank, count, shape=(50, 4), sparse_dim=1, dtype=torch.float32):
    """With repeated rows, as an embedding's gradient has them."""
    random = torch.Generator().manual_seed(rank)
    indices = torch.stack([torch.randint(n, (count,), generator=random) for n in shape])
    values = torch.randn(count, *shape[sparse_dim:], generator=random).to(dtype)
    tensor = torch.sparse_coo_tensor(indices[:sparse_dim], values, shape, check_invariants=True)
    return tensor.to(distopt.device())


def dense_mean(tensors):
    return sum(tensor.double().to_dense() for tensor in tensors) / len(tensors)


@case(transport=transports.NAMES, counts=[(30, 1, 7), (0, 9, 0), (0, 0, 0)])
def test_the_mean_is_that_of_the_dense_tensors(transport, counts):
    tensors = [drawn(rank, count) for rank, count in enumerate(counts)]
    mine = tensors[distopt.rank()].clone()
    with transports.using(transport):
        mean = distopt.all_reduce_sparse(mine)
    assert mean.is_coalesced()
    torch.testing.assert_close(mean.to_dense(), dense_mean(tensors).float())
    assert torch.equal(mine.to_dense(), tensors[distopt.rank()].to_dense())
    everyone = [None] * 3
    dist.all_gather_object(everyone, mean.values().tolist())
    assert everyone[0] == everyone[1] == everyone[2]


@case(kind=[((9,), 1), ((9, 5), 2), ((9, 5, 2), 1), ((9, 5, 2), 2)])
def test_any_number_of_sparse_and_dense_dimensions(kind):
    tensors = [drawn(rank, 1 + 3 * rank, *kind, torch.float64) for rank in range(3)]
    mean = distopt.all_reduce_sparse(tensors[distopt.rank()])
    torch.testing.assert_close(mean.to_dense(), dense_mean(tensors))


@case()
def test_none_counts_as_zeros():
    mean = distopt.all_reduce_sparse(drawn(1, 5) if distopt.rank() == 1 else None)
    torch.testing.assert_close(mean.to_dense(), drawn(1, 5).to_dense() / 3)
    assert distopt.all_reduce_sparse(None) is None


@case()
def test_sixteen_bits_are_summed_in_fp32_and_a_row_that_cancels_is_kept():
    values = torch.tensor([[40000.0], [distopt.rank() - 1]], dtype=torch.float16)
    mean = distopt.all_reduce_sparse(
        torch.sparse_coo_tensor([[2, 5]], values, (8, 1), check_invariants=True)
    )
    assert mean.dtype == torch.float16
    assert (mean.indices().tolist(), mean.values().tolist()) == ([[2, 5]], [[40000], [0]])


@case()
def test_a_subgroup_averages_by_itself():
    pair = dist.new_group([0, 2])
    if distopt.rank() != 1:
        mean = distopt.all_reduce_sparse(drawn(distopt.rank(), 6), process_group=pair)
        torch.testing.assert_close(mean.to_dense(), dense_mean([drawn(0, 6), drawn(2, 6)]).float())


@case()
def test_only_the_rows_are_sent():
    tensors = [drawn(rank, 10 * rank, (10**6, 16)).coalesce() for rank in range(3)]
    counts, group = [len(tensor.values()) for tensor in tensors], dist.group.WORLD
    comm = Communicator(group, "a test")
    sum_rows(comm, tensors[distopt.rank()], counts)
    assert comm.traffic().gradients == 2 * counts[distopt.rank()] * (8 + 16 * 4)


@case()
def test_one_rank_with_a_wrong_tensor_makes_all_raise():
    good = drawn(0, 3)
    for wrong, error, message in [
        (good.to_dense(), TypeError, "Pass sparse=True"),
        (good.long(), TypeError, "can't hold a mean"),
        ([good], TypeError, "tensor is a list"),
        (drawn(0, 3, (51, 4)), RuntimeError, r"the shape is \(50, 4\) on ranks 0, 2; \(51, 4\)"),
        (good.double(), RuntimeError, "the dtype is"),
    ]:
        with pytest.raises(error, match=message):
            distopt.all_reduce_sparse(wrong if distopt.rank() == 1 else good)
    torch.testing.assert_close(distopt.all_reduce_sparse(good).to_dense(), good.to_dense())


def test_a_plain_process_is_a_world_of_one():
    tensor = drawn(0, 80)
    torch.testing.assert_close(distopt.all_reduce_sparse(tensor).to_dense(), tensor.to_dense())
