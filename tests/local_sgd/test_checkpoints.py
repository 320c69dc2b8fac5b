"""``distopt.save`` in mid-period, when the ranks differ in weights and in state."""

import contextlib
import shutil
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist

import distopt
from distopt import DiLoCoAverager
from distopt import PostLocalSGDOptimizer as Wrapper
from tests.local_sgd.support import (
    AVERAGERS,
    assert_same_model,
    build,
    in_team,
    in_three_groups,
    job,
    subgroup,
    train,
)
from tests.ranks import Cases
from tests.zero.support import STAGES, adamw

pytestmark = pytest.mark.slow

case = Cases(world_size=4)


@contextlib.contextmanager
def shared_folder():
    names = [tempfile.mkdtemp() if distopt.rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield names[0]
    dist.barrier()
    if distopt.rank() == 0:
        shutil.rmtree(names[0])


@case(name=AVERAGERS)
def test_three_groups_and_a_resume_in_mid_period_change_nothing(name):
    expected = job(name, adamw)
    train(**expected, steps=range(14))
    stopped, resumed = job(name, in_three_groups), job(name, in_three_groups)
    train(**stopped, steps=range(7))
    with shared_folder() as folder:
        distopt.save(folder, stopped)
        distopt.load(folder, resumed)
    train(**resumed, steps=range(7, 14))
    assert_same_model(resumed["model"], expected["model"], rtol=0, atol=0)


@case(stage=STAGES, whole=[False, True])
def test_each_zero_subgroup_resumes_from_a_folder_of_its_own(stage, whole):
    def start():
        model = build(torch.float32)
        zero = in_team(model, adamw, stage=stage, dtype=torch.bfloat16)
        optimizer = Wrapper(zero, DiLoCoAverager(3))
        parts = {"optimizer": optimizer} if whole else {"zero": zero, "outer": optimizer.averager}
        return model, optimizer, {"model": model, **parts}

    (model, optimizer, things), (resumed, resumed_optimizer, resumed_things) = start(), start()
    train(model, optimizer, range(4))
    with shared_folder() as folder:
        own_folder = f"{folder}/{distopt.rank() // 2}"
        distopt.save(own_folder, things, process_group=subgroup())
        distopt.load(own_folder, resumed_things, process_group=subgroup())
    train(model, optimizer, range(4, 7))
    train(resumed, resumed_optimizer, range(4, 7))
    assert_same_model(resumed, model, rtol=0, atol=0)


@case(name=["periodic", "diloco"])
def test_fewer_ranks_go_on_from_averaged_weights(name):
    stopped = job(name, adamw)
    train(**stopped, steps=range(7))
    stopped["optimizer"].average_now()
    resumed = job(name, adamw, process_group=subgroup())
    with shared_folder() as folder:
        distopt.save(folder, stopped)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            distopt.load(folder, resumed, process_group=subgroup())
    assert any("no outer momentum" in str(each.message) for each in caught) == (name == "diloco")
    assert_same_model(resumed["model"], stopped["model"], rtol=0, atol=0)
    assert resumed["optimizer"].averager.step == 7
    train(**resumed, steps=range(7, 10))
