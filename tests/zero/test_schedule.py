"""Ranks replay one order of collectives, whatever path each takes, and also after an error."""

import contextlib
import gc
import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import distopt
from distopt.comm.control import ControlChannel
from tests import transports
from tests.ranks import Cases
from tests.stage3.support import rows
from tests.zero.support import WIDTH, Block, assert_same, both, compare, sgd

case = Cases(2)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(5))

    def forward(self, x, route=range(5), call=lambda block, x: block(x)):
        x = self.first(x)
        for number in route:
            x = call(self.blocks[number], x)
        return x.square().mean()


@contextlib.contextmanager
def counting_handshakes():
    phases, exchange = [], ControlChannel.exchange

    def noting(self, message, doing):
        phases.append(doing)
        return exchange(self, message, doing)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ControlChannel, "exchange", noting)
        yield phases


def sent_in(optimizer, work):
    before = optimizer.traffic().total
    work()
    return optimizer.traffic().total - before


@pytest.mark.slow
@Cases(3)(seed=range(12))
def test_drawn_paths_give_the_result_of_one_process(seed):
    draw = random.Random(seed)
    # Few enough that they recur, so that an order is replayed, and is then wrong on some ranks.
    known = [draw.choices(range(5), k=draw.randrange(7)) for _ in range(3)]
    routes = [draw.choices(known, k=3) if draw.random() < 0.6 else [known[0]] * 3 for _ in range(8)]
    reentrant = draw.choice([None, None, False, True])

    def call(block, x):
        return block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)

    def loop(side):
        for step, by_rank in enumerate(routes):
            side.mean(lambda r, s=step, at=by_rank: side.model(rows(s, r), at[r], call)).backward()
            if step % 3:
                side.finish_step()

    with transports.using(["strict", "native", "shm"][seed % 3]):
        compare(loop, Routed, stage=[3, 3, 2, 1][seed % 4])


@case(routes=[([0, 1, 2, 3, 4],) * 2, ([0, 2, 4], [0, 1, 4]), ([], [1, 1, 3, 1])])
def test_paths_that_stay_the_same_need_five_handshakes(routes):
    zero, _ = both(Routed, stage=3)
    for step in range(3):
        with counting_handshakes() as phases:
            zero.model(rows(step, 0), routes[distopt.rank()]).backward()
            zero.finish_step()
    assert len(phases) == 5


@case()
def test_a_loop_that_alternates_two_paths_sends_only_what_each_needs():
    def passes(zero, routes):
        for route in routes:
            zero.model(rows(0, 0), route).backward()

    routes = [[0, 1], [4, 3, 2]]
    fresh = [both(Routed, stage=3)[0] for _ in routes]
    # A first pass has no order to follow, and asks for each collective.
    needed = sum(
        sent_in(zero.optimizer, lambda zero=zero, route=route: passes(zero, [route]))
        for zero, route in zip(fresh, routes, strict=True)
    )
    zero, _ = both(Routed, stage=3)
    passes(zero, routes * 2)
    assert sent_in(zero.optimizer, lambda: passes(zero, routes)) == needed


@case(stage=[2, 3])
def test_a_second_model_in_the_middle_of_a_pass_costs_no_traffic(stage):
    outer, _ = both(Routed, stage=3)
    inner = Routed().to(distopt.device(), torch.float64)
    inner_optimizer = distopt.ZeroOptimizer(inner, sgd(inner), stage=stage)

    def call(block, x):
        return block(x) * (inner(x) if block is outer.model.blocks[2] else 1)

    def step():
        outer.model(rows(0, distopt.rank()), call=call).backward()
        outer.finish_step()
        inner_optimizer.step()
        inner_optimizer.zero_grad()

    first, *_, last = (sent_in(outer.optimizer, step) for _ in range(3))
    assert last == first


def fail(_):
    raise torch.OutOfMemoryError


@case(stage=[1, 2, 3])
def test_a_new_model_trains_after_the_last_was_dropped_with_a_failed_backward(stage):
    def call(block, x):
        x.register_hook(fail if not block.up.weight.requires_grad else lambda _: None)
        return block(x)

    with transports.using("strict"):
        zero, _ = both(stage=stage)
        zero.train([0])
        with contextlib.suppress(torch.OutOfMemoryError):
            zero.loss(1, call=call).backward()
        del zero
        gc.collect()
        compare(lambda side: side.train(), stage=stage)


@case()
def test_one_rank_raises_while_an_all_reduce_in_16_bits_is_under_way():
    def call(block, x):
        if block is zero.model.blocks[1] and distopt.rank() == 1:
            x.register_hook(fail)
        return block(x)

    with transports.using("strict"):
        zero, _ = both(stage=0, precision=torch.float32, reduce_dtype=torch.bfloat16)
        with pytest.raises(RuntimeError, match="different calls"):
            with contextlib.suppress(torch.OutOfMemoryError):
                zero.loss(0, call=call).backward()
            zero.optimizer.step()


@case(stage=[0, 1, 2, 3], transport=["native", "strict"])
def test_one_rank_raises_in_the_middle_of_backward(stage, transport):
    def call(block, x):
        if block is zero.model.blocks[1] and distopt.rank() == 1:
            x.register_hook(fail)
        return block(x)

    with transports.using(transport):
        zero, plain = both(stage=stage)
        zero.train([0])
        loss = zero.loss(1)
        usual = sent_in(zero.optimizer, loss.backward)
        zero.finish_step()
        loss, before = zero.loss(9, call=call), zero.optimizer.traffic().total
        if distopt.rank() == 1:
            with pytest.raises(torch.OutOfMemoryError):
                loss.backward()
            # With NCCL, rank 0's GPU would be waiting for each of these.
            assert transport != "native" or zero.optimizer.traffic().total - before == usual
        with pytest.raises(RuntimeError, match="different calls"):
            zero.optimizer.step() if distopt.rank() == 1 else loss.backward()
        zero.optimizer.zero_grad()
        zero.train([2])
    plain.train(range(3))
    assert_same(zero, plain)


@case()
def test_one_rank_raises_in_the_middle_of_forward():
    def call(block, x):
        if block is zero.model.blocks[1]:
            raise torch.OutOfMemoryError
        return block(x)

    with transports.using("native"):
        zero, _ = both(stage=3)
    zero.train([0])
    usual, before = sent_in(zero.optimizer, lambda: zero.loss(1)), zero.optimizer.traffic().total
    if distopt.rank() == 1:
        with pytest.raises(torch.OutOfMemoryError):
            zero.loss(1, call=call)
        assert zero.optimizer.traffic().total - before == usual
    zero.loss(1)


class Stream(torch.cpu.Stream):
    """Knows which operations it comes after, as a CUDA stream would."""

    def __init__(self):
        self.after = set()

    def wait_stream(self, other):
        self.after |= other.after


class Races(TorchDispatchMode):
    """Notes an operation on memory whose last write its stream hasn't waited for."""

    def __init__(self):
        super().__init__()
        self.found, self._last_write = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            leaves = torch.utils._pytree.tree_leaves(values)
            return [t.untyped_storage() for t in leaves if type(t) in (torch.Tensor, nn.Parameter)]

        result, stream = func(*args, **(kwargs or {})), torch.cpu.current_stream()
        if not func.is_view and "empty" not in func.__name__ and "set_" not in func.__name__:
            needed = {self._last_write.get(each) for each in storages(args)} - {None}
            self.found += [func] * (not needed <= stream.after)
            stream.after.add(write := object())
            written = args[0] if func._schema.is_mutable else result
            self._last_write |= dict.fromkeys(storages(written), write)
        return result


class Branch(nn.Linear):
    """On a GPU, autograd would run this layer's backward on the stream of its forward."""

    def forward(self, x):
        y, stream = super().forward(x), torch.cpu.current_stream()
        if y.requires_grad:
            y.register_hook(lambda _: setattr(torch.cpu, "_current_stream", stream))
        return y


@case(stage=[1, 2, 3])
def test_a_branch_on_a_second_stream_has_no_race(stage):
    main, side = Stream(), Stream()
    model = nn.ModuleList([Branch(WIDTH, WIDTH), Branch(WIDTH, WIDTH)])
    x = torch.ones(3, WIDTH)
    with torch.cpu.stream(main), Races() as races:
        whole = nn.Module()
        whole.layers, whole.forward = model, lambda: branches()
        optimizer = distopt.ZeroOptimizer(whole, sgd(model), stage=stage, bucket_mb=1)

        def branches():
            side.wait_stream(main)
            near = model[0](x)
            with torch.cpu.stream(side):
                far = model[1](x)
            return near, far

        for _ in range(2):
            torch.autograd.backward(whole(), [x, x])
            assert torch.cpu.current_stream() is main
            optimizer.step()
            optimizer.zero_grad()
    assert side.after - main.after == set()
    assert races.found == []
