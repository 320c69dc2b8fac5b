"""``optimizer.state`` acts as one process's would, or says that it is in shards."""

import collections
import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import optim

import distopt
from tests.ranks import Cases
from tests.zero.optimizers import Averaged, Normalised, used
from tests.zero.support import STAGES, adamw, assert_close, assert_same, both, compare

pytestmark = pytest.mark.slow

case, on_three = Cases(2), Cases(3)


class OtherAdam(optim.AdamW):
    """A subclass is stepped whole, on one rank."""


OPTIMIZERS = {
    "slices": adamw,
    "ours": lambda model: distopt.AdamW(model.parameters(), lr=0.01),
    "whole": lambda model: OtherAdam(model.parameters(), lr=0.01),
}


def assign(optimizer):
    optimizer.state = collections.defaultdict(dict)


def clear(optimizer):
    optimizer.state.clear()


def delete(optimizer):
    for param in list(optimizer.state)[::2]:
        del optimizer.state[param]


def empty(optimizer):
    for number, param in enumerate(optimizer.param_groups[0]["params"]):
        if number % 2:
            optimizer.state[param] = {}
        else:
            optimizer.state[param].clear()


def zero_in_place(optimizer):
    for state in optimizer.state.values():
        for value in state.values():
            if torch.is_tensor(value):
                value.data.zero_()


def zeros_like(optimizer):
    for param, state in optimizer.state.items():
        state["exp_avg"] = torch.zeros_like(param)
        state["exp_avg_sq"] = torch.full_like(state["exp_avg_sq"], 0.5)
        state["step"] = torch.tensor(7.0)


def mask(optimizer):
    for param, state in optimizer.state.items():
        rows = torch.arange(len(param), device=param.device) % 2
        state["exp_avg"].mul_(rows.view(-1, *[1] * (param.dim() - 1)))
        state["exp_avg_sq"] *= 2


def put_back(optimizer):
    for param in list(optimizer.state):
        state = optimizer.state.pop(param)
        assert param not in optimizer.state
        optimizer.state[param] = {key: value.to(value.device) for key, value in state.items()}


def keep_some(optimizer):
    kept = dict(list(optimizer.state.items())[::2])
    optimizer.state.clear()
    optimizer.state.update(kept)


def swap_back(optimizer):
    old, optimizer.state = optimizer.state, collections.defaultdict(dict)
    assert not optimizer.state
    optimizer.state = old


def set_state(optimizer):
    optimizer.__setstate__({"state": collections.defaultdict(dict)})


EDITS = [
    keep_some,
    swap_back,
    assign,
    clear,
    delete,
    empty,
    zero_in_place,
    zeros_like,
    mask,
    put_back,
]


@on_three(edit=EDITS, kind=OPTIMIZERS)
def test_the_usual_edits_give_one_processs_result(edit, kind):
    turn = EDITS.index(edit) + len(kind)

    def loop(side):
        side.train(range(2))
        edit(side.inner if turn % 3 else side.optimizer)
        side.train(range(2, 4))

    compare(loop, optimizer=OPTIMIZERS[kind], stage=turn % 4)


def outline(side):
    names = {id(param): name for name, param in side.model.named_parameters()}
    return {
        names[id(param)]: {key: (value.shape, value.dtype) for key, value in state.items()}
        for param, state in side.optimizer.state.items()
    }


@on_three(stage=[0, 2], kind=["slices", "whole"])
def test_every_rank_sees_the_keys_and_shapes_of_one_process(stage, kind):
    zero, plain = both(optimizer=OPTIMIZERS[kind], stage=stage)
    assert outline(zero) == {}
    for side in (zero, plain):
        side.train()
    assert outline(zero) == outline(plain)

    loaded, _ = both(optimizer=OPTIMIZERS[kind], stage=stage)
    loaded.optimizer.load_state_dict(plain.optimizer.state_dict())
    assert outline(loaded) == outline(plain)

    loaded, _ = both(optimizer=OPTIMIZERS[kind], stage=stage)
    with tempfile.TemporaryDirectory() as mine:
        folder = [mine]
        dist.broadcast_object_list(folder)
        distopt.save(folder[0], {"optimizer": zero.optimizer})
        distopt.load(folder[0], {"optimizer": loaded.optimizer})
        dist.barrier()
    assert outline(loaded) == outline(plain)


READS = [
    lambda state: state["exp_avg"].abs().quantile(0.9),
    lambda state: state["exp_avg"].clone(),
    lambda state: state["exp_avg"][0],
    lambda state: state["exp_avg"].tolist(),
    lambda state: int(state["step"]),
    lambda state: state["exp_avg"].mul_(state["exp_avg_sq"]),
    lambda state: copy.deepcopy(state)["exp_avg"],
]


@case(stage=STAGES, kind=["slices", "whole"])
def test_a_read_is_right_or_raises_on_every_rank(stage, kind):
    zero, plain = both(optimizer=OPTIMIZERS[kind], stage=stage)
    for side in (zero, plain):
        side.train()
    for ours, theirs in zip(used(zero.model), used(plain.model), strict=True):
        for read in READS:
            if stage == 0:
                expected = read(plain.optimizer.state[theirs])
                assert_close(read(zero.optimizer.state[ours]), expected)
            else:
                with pytest.raises(RuntimeError, match="is in shards.*state_dict"):
                    read(zero.optimizer.state[ours])
    assert_same(zero, plain)


@case()
def test_a_reset_on_one_rank_raises():
    zero, _ = both(optimizer=adamw, stage=1)
    zero.train()
    if distopt.rank() == 0:
        zero_in_place(zero.optimizer)
    with pytest.raises(RuntimeError, match="changed optimizer.state"):
        zero.train()


@case()
def test_keys_that_come_late_reach_every_rank():
    zero, plain = both(optimizer=lambda model: optim.SGD(model.parameters(), lr=0.1), stage=1)
    for side in (zero, plain):
        side.train()
        side.optimizer.param_groups[0]["momentum"] = 0.9
        side.train()
    assert outline(zero) == outline(plain)


@case(edit=[assign, delete, zeros_like, swap_back, set_state])
def test_the_state_of_a_list_of_optimizers(edit):
    zero, plain = both(optimizer=adamw, stage=2)
    parts = [adamw(zero.model.head), adamw(zero.model.blocks)]
    plain.optimizer = optim.AdamW(
        [
            {"params": o.param_groups[0]["params"]}
            for o in (adamw(plain.model.head), adamw(plain.model.blocks))
        ],
        lr=0.01,
        weight_decay=0.1,
    )
    zero.optimizer = distopt.ZeroOptimizer(zero.model, parts, stage=2)
    for side in (zero, plain):
        side.train()
        edit(side.optimizer)
        side.train()
    assert_same(zero, plain)


@case(stage=STAGES, through=["optimizer", "inner"])
def test_train_and_eval_move_the_weights_as_in_one_process(stage, through):
    def loop(side):
        side.train()
        getattr(side, through).eval()
        evaluated = copy.deepcopy(dict(side.model.state_dict()))
        getattr(side, through).train()
        side.train()
        getattr(side, through).eval()
        return evaluated

    compare(loop, optimizer=lambda model: Averaged(model.parameters()), stage=stage)
    assert not hasattr(both(stage=stage)[0].optimizer, "eval")


@case(as_views=[False, True])
def test_eval_and_the_state_beside_ddp(as_views):
    zero, plain = both(optimizer=lambda model: Averaged(model.parameters()))
    model = zero.optimizer.unwrap()
    zero.optimizer = distopt.ZeroRedundancyOptimizer(
        model.parameters(), Averaged, parameters_as_bucket_view=as_views
    )
    zero.ranks = plain.ranks  # what DDP would give
    for side in (zero, plain):
        side.train()
        side.optimizer.state[side.model.head.bias]["fast"].zero_()
        side.optimizer.eval()
    assert_close(model.state_dict(), plain.model.state_dict())
    with pytest.raises(RuntimeError, match="is in shards"):
        zero.optimizer.state[model.head.bias]["fast"].sum()


@on_three(stage=STAGES)
def test_an_optimizer_that_takes_its_gradients_for_granted(stage):
    def loop(side):
        side.train()
        side.optimizer.load_state_dict(side.optimizer.state_dict())
        side.train()

    compare(loop, optimizer=lambda model: Normalised(used(model)), stage=stage)


class TakesItsStateForGranted(Averaged):
    def eval(self):
        assert all(self.state[param] for param in self.param_groups[0]["params"])
        super().eval()


@case()
def test_an_eval_that_takes_the_state_for_granted():
    def loop(side):
        side.train()
        side.optimizer.eval()

    compare(loop, optimizer=lambda model: TakesItsStateForGranted(used(model)), stage=2)


class Communicating(optim.SGD):
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            dist.broadcast(param.data, 0)


@case()
def test_an_optimizer_that_communicates_is_refused():
    with pytest.raises(TypeError, match="communicates by itself.*stage=0"):
        both(optimizer=lambda model: Communicating(model.parameters()), stage=1)
    compare(lambda side: side.train(), optimizer=lambda m: Communicating(used(m)), stage=0)
