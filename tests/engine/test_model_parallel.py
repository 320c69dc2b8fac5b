"""Two copies of a model that is split in two, against the whole model in one process."""

import copy
import functools
import math
import shutil
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import get_total_norm

import distopt
from tests.engine.support import SGD, build, engine_for, shared_folder
from tests.ranks import Cases
from tests.zero.support import STAGES, assert_close, batch

pytestmark = pytest.mark.slow
case = Cases(world_size=4)

#: The dimension along which each split parameter is cut.
CUTS = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


@functools.cache
def mpu():
    model, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    data, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return types.SimpleNamespace(
        get_data_parallel_group=lambda: data, get_model_parallel_group=lambda: model
    )


def summed(tensor):
    total = tensor.clone()
    dist.all_reduce(total, group=mpu().get_model_parallel_group())
    return total


class Mlp(nn.Module):
    is_split = False

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 7)
        self.up, self.down = nn.Linear(7, 6), nn.Linear(6, 11, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.is_split:
            x.register_hook(summed)
        logits = self.down(torch.tanh(self.up(x)))
        if self.is_split:
            logits = logits + (summed(logits.detach()) - logits.detach())
        return nn.functional.cross_entropy(logits.double(), (3 * tokens + 1) % 11)


def my_part(whole):
    model = copy.deepcopy(whole)
    model.is_split = True
    for name, dimension in CUTS.items():
        param = model.get_parameter(name)
        param.data = param.data.chunk(2, dimension)[distopt.rank() % 2].contiguous()
        # Megatron's old mark and its new one.
        setattr(param, "model_parallel" if dimension else "tensor_model_parallel", True)
    return model


def split_engine(whole, **keys):
    return engine_for(my_part(whole), arguments={"mpu": mpu(), "training_data": range(10)}, **keys)


def step(engine, number):
    engine.backward(engine(batch(number, distopt.rank() // 2)))
    engine.step()


@case(stage=STAGES)
def test_clipping_goes_by_the_whole_models_norm(stage):
    whole = build(Mlp)
    engine = split_engine(whole, stage=stage, train_batch_size=10, gradient_clipping=0.1)
    optimizer = torch.optim.SGD(whole.parameters(), **SGD["params"])
    for number in range(3):
        step(engine, number)
        ((whole(batch(number, 0)) + whole(batch(number, 1))) / 2).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1).item()
        optimizer.step()
        optimizer.zero_grad()
        assert engine.get_global_grad_norm() == pytest.approx(norm) and norm > 0.1
    assert_close(dict(engine.module.state_dict()), dict(my_part(whole).state_dict()))
    assert_close(engine.optimizer.weight_norm(), get_total_norm(whole.parameters()).detach())
    assert (engine.dp_world_size, engine.mp_world_size, engine.world_size) == (2, 2, 4)
    order = torch.utils.data.DistributedSampler(range(10), 2, distopt.rank() // 2)
    assert next(iter(engine.training_dataloader)).tolist() == list(order)


@case(stage=[0, 2], name=["up.weight", "embedding.weight"])
def test_an_overflow_in_one_part_skips_the_step_in_all(stage, name):
    fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
    engine = split_engine(build(Mlp, torch.float32), stage=stage, fp16=fp16)
    before = copy.deepcopy(engine.module.state_dict())
    factor = math.inf if distopt.rank() == 3 else 1
    with engine.module.get_parameter(name).register_hook(lambda gradient: gradient * factor):
        step(engine, 0)
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 8)
    assert_close(engine.module.state_dict(), before, rtol=0, atol=0)
    step(engine, 0)
    assert engine.was_step_applied()


@case()
def test_a_checkpoint_keeps_each_part():
    adam = {"type": "Adam", "params": {"lr": 0.01}}
    saved, resumed = (split_engine(build(Mlp), stage=n, optimizer=adam) for n in (3, 1))
    step(saved, 0)
    with shared_folder() as folder:
        saved.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
        for engine in (saved, resumed):
            step(engine, 1)
        saved.save_16bit_model(folder)
        expected = torch.load(folder / f"mp_rank_0{distopt.rank() % 2}" / "pytorch_model.bin")
        assert_close(dict(resumed.module.state_dict()), expected)

        with pytest.raises(ValueError, match="in 2 parts, and this job in 1"):
            engine_for(build(Mlp)).load_checkpoint(folder)
        with pytest.raises(ValueError, match="Export each .*global_step1.mp_rank_00"):
            distopt.export(folder, folder / "model.safetensors")
        # The ranks of the other part must not go on with weights of another step.
        hook = resumed.module.register_load_state_dict_post_hook(
            lambda *_: None if distopt.rank() else open(folder / "vocabulary.txt")  # noqa: SIM115
        )
        with hook, pytest.raises(ValueError, match="vocabulary.txt"):
            resumed.load_checkpoint(folder)
        assert_close(dict(resumed.module.state_dict()), expected)

        saved.save_checkpoint(folder, "torn")
        if distopt.rank() == 0:
            older, newer = (folder / tag / "mp_rank_01" for tag in ("global_step1", "torn"))
            shutil.copytree(older, newer, dirs_exist_ok=True)
        with pytest.raises(RuntimeError, match="cut short"):
            resumed.load_checkpoint(folder)


@case()
def test_groups_that_make_no_grid_are_refused():
    same = mpu().get_data_parallel_group
    wrong = types.SimpleNamespace(get_data_parallel_group=same, get_model_parallel_group=same)
    with pytest.raises(ValueError, match="a row and a column"):
        engine_for(arguments={"mpu": wrong})
