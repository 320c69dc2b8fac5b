import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging import averagers as theirs
from torch.distributed.algorithms.model_averaging import hierarchical_model_averager
from torch.distributed.optim import PostLocalSGDOptimizer as TheirOptimizer

import distopt
from distopt import DiLoCoAverager, HierarchicalModelAverager, PeriodicModelAverager
from distopt import PostLocalSGDOptimizer as Wrapper
from distopt.local_sgd.packing import cut, fill_buckets, pack, unpack
from tests import transports
from tests.local_sgd.support import SMALL, Simulation, alone, assert_same_model, build, train
from tests.ranks import Cases
from tests.zero.support import adamw, sgd

case = Cases(world_size=4)
slow = pytest.mark.slow


def filled(value, *shape, dtype=torch.float32):
    return nn.Parameter(torch.full(shape, value, dtype=dtype, device=distopt.device()))


def assert_like_torchs(ours, in_torch):
    """The layer that no rank uses stays equal, so it doesn't matter that torch skips it."""
    model, their_model = build(), build()
    optimizer, their_optimizer = (
        Wrapper(sgd(model), ours),
        TheirOptimizer(sgd(their_model), in_torch),
    )
    for step in range(10):
        train(model, optimizer, [step])
        train(their_model, their_optimizer, [step])
        assert_same_model(model, their_model)
    torch.testing.assert_close(optimizer.state_dict(), their_optimizer.state_dict())


@slow
@case(period=[2, 4], warmup=[0, 3])
def test_periodic_gives_torchs_numbers(period, warmup):
    ours = PeriodicModelAverager(period, warmup, bucket_mb=SMALL)
    assert_like_torchs(ours, theirs.PeriodicModelAverager(period, warmup))


@slow
@case(levels=[{2: 2, 4: 4}, {1: 1, 2: 2, 3: 4}], warmup=[0, 3])
def test_hierarchical_gives_torchs_numbers(levels, warmup):
    in_torch = hierarchical_model_averager.HierarchicalModelAverager(levels, warmup)
    assert_like_torchs(HierarchicalModelAverager(levels, warmup), in_torch)


@slow
@case()
def test_our_parts_and_torchs_fit_each_other():
    assert_like_torchs(theirs.PeriodicModelAverager(3), PeriodicModelAverager(3))


@slow
@case(transport=transports.NAMES, wire=[None, torch.bfloat16, torch.float16])
def test_diloco_matches_a_simulation(transport, wire):
    model = build()
    expected = Simulation(model, adamw, alone()).diloco(steps=7, period=3)
    with transports.using(transport):
        averager = DiLoCoAverager(3, wire_dtype=wire, bucket_mb=10 * SMALL)
        train(model, Wrapper(adamw(model), averager), range(7))
    # Weights move by up to 0.1 here. The error must scale with that, and not with the weights.
    rounding = {"rtol": 0, "atol": 0.3 * torch.finfo(wire).eps} if wire else {}
    assert_same_model(model, expected, **rounding)


@slow
@case(wire=[None, torch.bfloat16])
def test_dilocos_state_is_sharded_and_its_bytes_are_as_predicted(wire):
    weight, frozen = filled(1.0, 40, 10), filled(1.0, 400).requires_grad_(False)
    averager = DiLoCoAverager(2, wire_dtype=wire)
    averager.start([weight, frozen])
    before = averager.traffic().total
    for _ in range(4):
        averager.average_parameters([weight, frozen])
    assert averager.traffic().total - before == 2 * (2 * 300 * (2 if wire else 4))
    ((anchor, momentum),), *others = averager.state_dict()["outer"]["states"].values()
    assert not others
    assert anchor.untyped_storage().nbytes() == (1600 if wire else 400)
    assert momentum.untyped_storage().nbytes() == 400


@slow
@case(wire=[None, torch.bfloat16])
def test_diloco_keeps_the_bits_that_bf16_weights_lose(wire):
    weight = filled(1.0, 5, dtype=torch.bfloat16)
    averager = DiLoCoAverager(1, outer_lr=0.25, outer_momentum=0, wire_dtype=wire)
    averager.start([weight])
    for _ in range(8):
        weight.data += 2**-7  # the next bf16. A quarter of that would round away.
        averager.average_parameters([weight])
    assert weight.tolist() == [1 + 2**-6] * 5


@slow
@case()
def test_diloco_leaves_a_frozen_parameter_and_takes_on_a_thawed_one():
    first, second = filled(0.0, 3), filled(0.0, 3).requires_grad_(False)
    optimizer = Wrapper(
        torch.optim.SGD([first, second], lr=1), DiLoCoAverager(2, outer_lr=1, outer_momentum=0.5)
    )

    def step(param):
        param.grad = torch.full_like(param, distopt.rank())  # the mean is 1.5
        optimizer.step()
        optimizer.zero_grad()

    step(first)
    first.requires_grad_(False), second.requires_grad_(True)
    step(second)
    assert first.tolist() == second.tolist() == [-1.5 * 1.5] * 3
    step(second), step(second)
    assert first.tolist() == [-2.25] * 3
    assert second.tolist() == [-2.25 - (3 + 0.5 * (0.5 * 1.5 + 3))] * 3


@slow
@case()
def test_what_is_averaged_and_where_it_lands():
    rank = float(distopt.rank())
    without_gradient, frozen = filled(rank, 70), filled(rank, 3).requires_grad_(False)
    strided = nn.Parameter(filled(rank, 2, 30, 3, 3).data.to(memory_format=torch.channels_last))
    others = [filled(rank, 90, dtype=d) for d in (torch.float16, torch.float64, torch.complex64)]
    large = filled(60000.0, 5, dtype=torch.float16)
    params = [without_gradient, frozen, strided, *others, large, filled(rank), filled(rank, 0)]
    if rank == 1:
        without_gradient.grad = torch.ones_like(without_gradient)
    places = [(param.data_ptr(), param.stride()) for param in params]
    PeriodicModelAverager(2, bucket_mb=SMALL).average_parameters(iter([*params, strided]))
    for param in params:
        assert (param == {id(frozen): rank, id(large): 60000}.get(id(param), 1.5)).all()
    assert [(param.data_ptr(), param.stride()) for param in params] == places


@slow
@case(resume=[False, True])
def test_a_parameter_that_was_frozen_in_mid_period_is_averaged_once_more(resume):
    weight, averager = filled(0.0, 2), PeriodicModelAverager(3)
    for step in range(7):
        weight.data.fill_(distopt.rank())
        averager.average_parameters([weight])
        assert weight[0] == (1.5 if step in (0, 3) else distopt.rank())
        weight.requires_grad_(step < 1)
        if resume:
            saved, averager = averager.state_dict(), PeriodicModelAverager(3)
            averager.load_state_dict(saved)


@slow
@case(kind=[PeriodicModelAverager, DiLoCoAverager])
def test_whatever_has_a_gradient_is_averaged(kind):
    def run(requires_grad):
        weight = filled(0.0, 2).requires_grad_(requires_grad)
        optimizer = Wrapper(torch.optim.SGD([weight], lr=1, momentum=0.5), kind(2))
        for _ in range(6):
            weight.grad = torch.full_like(weight, distopt.rank())
            optimizer.step()
            optimizer.zero_grad()
        optimizer.average_now()
        return weight.tolist()

    assert run(requires_grad=False) == run(requires_grad=True)


@slow
@case()
def test_what_has_drifted_is_known_straight_after_a_load():
    weight, averager = filled(float(distopt.rank()), 2), PeriodicModelAverager(3)
    averager.step = 1
    averager.average_parameters([weight])
    weight.requires_grad_(False)
    for _ in range(2):
        saved, averager = averager.state_dict(), PeriodicModelAverager(3)
        averager.load_state_dict(saved)
    averager.average_now([weight])
    assert weight.tolist() == [1.5, 1.5]


@slow
@case(kind=[PeriodicModelAverager, DiLoCoAverager], included=[False, True])
def test_buffers_are_averaged_on_request(kind, included):
    trio, _ = dist.new_subgroups_by_enumeration([[0, 1, 2], [3]])
    model = nn.BatchNorm1d(3).to(distopt.device())
    model.register_buffer("constant", torch.randn(99).fill_(-3.4e38).add_(3e38 * torch.rand(99)))
    constant = model.constant.clone()
    averager = kind(2, process_group=trio, buffers=model if included else None)
    model.running_mean = torch.full_like(model.running_mean, distopt.rank())
    model.num_batches_tracked += distopt.rank()
    averager.average_now(model.parameters())
    assert model.running_mean[0] == (1 if included and distopt.rank() < 3 else distopt.rank())
    assert model.num_batches_tracked == distopt.rank()
    assert torch.equal(model.constant, constant)
    assert averager.step == 0


@slow
@case()
def test_a_rank_outside_the_group_keeps_its_weights():
    weight = filled(float(distopt.rank()), 2)
    averager = PeriodicModelAverager(2, process_group=dist.new_group([1, 3]))
    averager.average_parameters([{"params": weight}])
    assert weight[0] == (0, 2, 2, 2)[distopt.rank()]


@slow
@case()
def test_a_hierarchy_inside_a_subgroup():
    half, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    averager, weight, seen = HierarchicalModelAverager({1: 1, 2: 2}, 0, half), filled(0.0, 1), []
    for _ in range(2):
        weight.data.fill_(distopt.rank())
        averager.average_parameters([weight])
        seen.append(weight.item())
    assert seen == [1 + distopt.rank() % 2, distopt.rank()]


REFUSED = [
    (PeriodicModelAverager, {"period": 0}, "period is 0"),
    (PeriodicModelAverager, {"period": 2.5}, "period is 2.5"),
    (PeriodicModelAverager, {"period": float("inf")}, "period is inf"),
    (PeriodicModelAverager, {"period": "4"}, "period is '4'"),
    (PeriodicModelAverager, {"warmup_steps": -1}, "warmup_steps is -1"),
    (PeriodicModelAverager, {"bucket_mb": 0}, "bucket_mb is 0"),
    (PeriodicModelAverager, {"buffers": True}, "buffers is True. Pass the model"),
    (PeriodicModelAverager, {"period": 5}, "period is 4 on ranks 0, 1, 3; 5 on rank 2"),
    (DiLoCoAverager, {"period": -3}, "period is -3"),
    (DiLoCoAverager, {"outer_lr": float("nan")}, "outer_lr is nan"),
    (DiLoCoAverager, {"outer_momentum": 1}, "outer_momentum is 1"),
    (DiLoCoAverager, {"wire_dtype": torch.int8}, "wire_dtype is torch.int8"),
    (DiLoCoAverager, {"outer_lr": 0.5}, "outer_lr is 0.7 on ranks"),
    (HierarchicalModelAverager, {"period_group_size_dict": {}}, "period_group_size_dict is {}"),
    (HierarchicalModelAverager, {"period_group_size_dict": {2: 3, 4: 4}}, "doesn't divide 4"),
    (HierarchicalModelAverager, {"period_group_size_dict": {2: 2}}, "never all be averaged"),
    (HierarchicalModelAverager, {"period_group_size_dict": {8: 2, 4: 4}}, "short to long"),
    (HierarchicalModelAverager, {"period_group_size_dict": {0: 2, 4: 4}}, "A period is 0"),
]


@slow
@case()
def test_one_rank_with_a_wrong_argument_makes_all_raise():
    for kind, wrong, message in REFUSED:
        is_tree = kind is HierarchicalModelAverager
        good = {"period_group_size_dict": {4: 4}} if is_tree else {"period": 4}
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            kind(**good | (wrong if distopt.rank() == 2 else {}))


@slow
@case()
def test_ranks_that_differ_at_an_averaging_all_raise():
    averager, weights = PeriodicModelAverager(2), [filled(1.0, 3), filled(1.0, 2)]
    weights[1].requires_grad_(distopt.rank() != 3)
    with pytest.raises(RuntimeError, match="number of trained parameters is 2 on ranks 0, 1, 2"):
        averager.average_parameters(weights)
    weights[1].requires_grad_(True)
    averager.step = 2 * (distopt.rank() == 0)
    with pytest.raises(RuntimeError, match="the step is 2 on rank 0; 0 on ranks 1, 2, 3"):
        averager.average_parameters(weights)


def test_bad_arguments_in_a_plain_process():
    with pytest.raises(ValueError, match="period is 0"):
        PeriodicModelAverager(0)
    with pytest.warns(UserWarning, match="period of 1"):
        averager = PeriodicModelAverager(1)
    for wrong in (nn.Linear(1, 1), torch.ones(2), nn.Linear(1, 1).named_parameters()):
        with pytest.raises(TypeError, match=r"Pass model.parameters\(\)"):
            averager.average_parameters(wrong)
    once = nn.Linear(1, 1).parameters()
    averager.average_parameters(once)
    with pytest.raises(ValueError, match="A generator is used up"):
        averager.average_parameters(once)
    assert averager.step == 1


def test_diloco_in_a_plain_process():
    model = build()
    expected = Simulation(model, sgd, [[0]]).diloco(steps=5, period=2)
    train(model, Wrapper(sgd(model), DiLoCoAverager(2)), range(5))
    assert_same_model(model, expected)


@pytest.mark.parametrize("seed", range(20))
def test_buckets_are_bounded_and_hold_each_element_once(seed):
    torch.manual_seed(seed)
    capacity, shards = 4 * int(torch.randint(1, 60, ())), 1 + seed % 4
    shapes = [torch.randint(7, (dims % 4,)).tolist() for dims in range(9)]
    tensors = [torch.randn(shape).permute(torch.randperm(len(shape)).tolist()) for shape in shapes]
    before = copy.deepcopy(tensors)
    pieces = [piece for tensor in tensors for piece in cut(tensor, capacity)]
    for positions in fill_buckets(pieces, capacity):
        bucket = [pieces[position] for position in positions]
        assert sum(piece.nbytes for piece in bucket) <= capacity
        unpack(2 * pack(bucket, shards), bucket)
    torch.testing.assert_close(tensors, [2 * tensor for tensor in before])
