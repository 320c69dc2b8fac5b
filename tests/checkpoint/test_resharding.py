"""What three ranks have saved loads on one, two and four, and in a plain process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

import distopt
from tests.checkpoint.support import (
    OPTIMIZERS,
    Run,
    assert_identical,
    barrier,
    shards_in,
    shared_folder,
)
from tests.ranks import Cases
from tests.zero.support import assert_close, batch

pytestmark = pytest.mark.slow
case = Cases(world_size=4)

BF16 = {"dtype": torch.bfloat16}
_groups = {}


def on_first(size, work):
    """Run ``work(group)`` on the first ``size`` ranks, and give rank 0's result to all."""
    if size not in _groups:
        _groups[size] = dist.new_group(list(range(size)))
    result = [work(_groups[size]) if distopt.rank() < size else None]
    dist.broadcast_object_list(result, device=torch.device("cpu"))
    return result[0]


def make(group, stage, name="adamw", seed=0, **options):
    if stage is None:
        return Run(None, OPTIMIZERS[name], seed=seed)
    return Run(stage, OPTIMIZERS[name], seed=seed, process_group=group, **options)


def saved_state(folder, size, build):
    def work(group):
        run = build(group).train(range(2), rank=0)
        distopt.save(folder, run.things, process_group=group)
        return run.state()

    return on_first(size, work)


def check_loads(folder, size, build, expected):
    def work(group):
        run = build(group)
        distopt.load(folder, run.things, process_group=group)
        found = run.state()
        # A frozen weight has no master, and so takes the model's dtype.
        for key in ("blocks.1.up.weight", "blocks.1.up.bias"):
            expected["weights"][key] = saved[key].to(found["weights"][key].dtype)
        assert_identical(found, expected)
        run.train([2])

    saved, expected = expected["weights"], {**expected, "weights": dict(expected["weights"])}
    on_first(size, work)


@case(stage=[None, 0, 1, 3], name=["adamw", "muon"], precision=["fp32", "bf16"])
def test_state_and_masters_are_bit_equal_on_other_ranks(stage, name, precision):
    options = BF16 if precision == "bf16" else {}
    loaders = [(1, 3, BF16), (2, 2, {"offload": True, **BF16}), (4, 3, {}), (1, None, {})]
    with shared_folder() as folder:
        expected = saved_state(folder, 3, lambda group: make(group, stage, name, **options))
        for size, other, settings in loaders:
            check_loads(
                folder, size, lambda g, s=other, o=settings: make(g, s, name, 1, **o), expected
            )


@case(stage=[1, 3], name=["adamw", "adafactor", "lamb"])
def test_training_goes_on_as_in_one_process(stage, name):
    def build(group, stage, seed):
        run = Run(seed=seed, build=lambda: Run(seed=seed).model.double())
        run.optimizer = OPTIMIZERS[name](run.model)
        if stage is not None:
            run.optimizer = distopt.ZeroOptimizer(
                run.model, run.optimizer, stage=stage, process_group=group
            )
        return run

    def train(run, steps, ranks):
        for step in steps:
            (sum(run.model(batch(step, rank)) for rank in ranks) / len(ranks)).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run

    def begin(group):
        run = train(build(group, 4 - stage, 0), range(2), [distopt.rank()])
        distopt.save(folder, run.things, process_group=group)

    with shared_folder() as folder:
        on_first(3, begin)
        resumed = build(None, stage, 1)
        distopt.load(folder, resumed.things)
    plain = train(train(build(None, None, 0), range(2), range(3)), range(2, 4), range(4))
    assert_close(train(resumed, range(2, 4), [distopt.rank()]).state(), plain.state())


def redundancy(group, seed=0):
    run = Run(seed=seed)
    run.model = DistributedDataParallel(run.model, process_group=group, find_unused_parameters=True)
    run.optimizer = distopt.ZeroRedundancyOptimizer(
        run.model.parameters(), torch.optim.AdamW, group, lr=0.01
    )
    return run


@case()
def test_zero_redundancy_optimizer_in_both_directions():
    with shared_folder() as folder:
        expected = saved_state(folder, 3, redundancy)
        check_loads(folder, 2, lambda group: make(group, 3, seed=1), expected)
        check_loads(folder, 1, lambda group: make(group, None, seed=1), expected)
        expected = saved_state(folder, 2, lambda group: make(group, 2))
        assert len(shards_in(folder)) == 2
        check_loads(folder, 4, lambda group: redundancy(group, 1), expected)


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@case(stage=[1, 3])
def test_a_rank_writes_its_shard_and_reads_the_ranges_that_it_needs(stage):
    def build(group):
        model = nn.Linear(2048, 2048, bias=False).to(distopt.device())
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer = distopt.ZeroOptimizer(model, optimizer, stage=stage, process_group=group)
        return {"model": model, "optimizer": optimizer}

    def begin(group):
        things = build(group)
        things["model"](torch.ones(2048, device=distopt.device())).sum().backward()
        things["optimizer"].step()
        distopt.save(folder, things, process_group=group)
        return things["optimizer"].state_dict()["state"], things["model"].state_dict()

    one_copy = 4 * 2048**2
    with shared_folder() as folder:
        expected = on_first(3, begin)
        sizes = [shard.stat().st_size for shard in shards_in(folder)]
        assert sizes == pytest.approx([one_copy] * 3, rel=0.001)
        things = build(None)
        before = bytes_read()
        distopt.load(folder, things)
        read = bytes_read() - before
    # A quarter of each moment, and of the weights twice: to check them, and to load them. Each of
    # the four ranges may begin and end inside a block.
    assert one_copy <= read <= one_copy + 4 * 2 * 2**19
    assert_identical(
        (things["optimizer"].state_dict()["state"], things["model"].state_dict()), expected
    )


class Position:
    def __init__(self, at):
        self.at = at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@case()
def test_values_that_differ_by_rank_are_left_out_on_other_ranks():
    rank, own, common = distopt.rank(), Position(-1), Position(-1)
    things = {"own": Position(rank), "common": Position(7), "seed": torch.tensor(rank), "step": 3}
    with shared_folder() as folder:
        on_first(3, lambda group: distopt.save(folder, things, process_group=group))
        with pytest.warns(UserWarning, match=r"left out things\['own'\], things\['seed'\]"):
            assert distopt.load(folder, {"own": own, "common": common}) == {"step": 3}
    assert (own.at, common.at) == (-1, 7)


def local_sgd(group, seed=0):
    run = Run(seed=seed)
    averager = PeriodicModelAverager(period=3, process_group=group)
    run.optimizer = PostLocalSGDOptimizer(run.optimizer, averager)
    return run


@case()
def test_weights_that_differ_by_rank_load_only_on_as_many_ranks():
    def resume(group):
        first, second = local_sgd(group).train(range(2)), local_sgd(group, 1)
        distopt.save(folder, first.things, process_group=group)
        distopt.load(folder, second.things, process_group=group)
        assert_identical(second.train(range(2, 5)).state(), first.train(range(2, 5)).state())
        with pytest.raises(ValueError, match="not under ZeroOptimizer"):
            distopt.load(folder, make(group, 1).things, process_group=group)

    with shared_folder() as folder:
        on_first(3, resume)
        with pytest.raises(ValueError, match=r"embedding.weight'\] differs between the 3 ranks"):
            distopt.load(folder, local_sgd(None).things)
        with pytest.raises(ValueError, match="no one model to export"):
            distopt.export(folder, folder / "model.safetensors")


@case()
def test_after_averaging_only_the_moments_are_left_out():
    def begin(group):
        run = local_sgd(group).train(range(4))
        run.optimizer.param_groups[0]["lr"] = 0.5
        distopt.save(folder, run.things, process_group=group)
        return run.state()["weights"]

    with shared_folder() as folder:
        expected, run = on_first(3, begin), local_sgd(None)
        with pytest.warns(UserWarning, match=r"left out the state of things\['optimizer'\]"):
            distopt.load(folder, run.things)
    assert_identical(run.state(), {"weights": expected, "state": {}, "rates": [0.5]})
    assert run.optimizer.averager.step == 4


@case()
def test_two_groups_save_side_by_side_and_must_name_their_group():
    group, _ = dist.new_subgroups(2)
    first, second = make(group, 3).train(range(2)), make(group, 1, seed=1)
    with shared_folder() as folder:
        with pytest.raises(ValueError, match="Pass the optimizer's group as process_group="):
            distopt.save(folder, first.things)
        own = folder / str(distopt.rank() // 2)
        distopt.save(own, first.things, process_group=group)
        barrier()
        distopt.load(own, second.things, process_group=group)
    assert_identical(second.state(), first.state())
