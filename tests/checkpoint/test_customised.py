"""Resuming with fused kernels, sparse state, and state dicts that the user has changed."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

import distopt
from tests.checkpoint.support import Run, Table, assert_identical, shared_folder
from tests.checkpoint.test_resume import check_resumes
from tests.ranks import Cases
from tests.zero.support import Net, assert_close, sgd

pytestmark = pytest.mark.slow
case = Cases(world_size=2)


@case(stage=[1, 3], kind=["AdamW", "Lamb"])
def test_our_fused_optimizers_resume(stage, kind):
    def fused(model):
        return getattr(distopt, kind)(model.parameters(), lr=0.01, fused=True)

    check_resumes(lambda seed: Run(stage, fused, seed=seed, dtype=torch.bfloat16), warm=True)


@case(stage=[1, 2], before=[0, 1])
def test_sparse_momentum_goes_on_in_shards(stage, before):
    def make(stage, seed):
        return Run(
            stage,
            lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
            seed=seed,
            build=lambda: Table(11, 3, sparse=True),
        )

    plain, sharded = make(None, 0).train(range(2), rank=0), make(stage, 1).train(range(before))
    assert plain.optimizer.state[plain.model.weight]["momentum_buffer"].is_sparse
    with shared_folder() as folder:
        distopt.save(folder, plain.things)
        distopt.load(folder, sharded.things)
    assert_close(*(run.train([2, 3], rank=0).state()["weights"] for run in (sharded, plain)))


@case(stage=[2, 3], base=["torch", "ours"])
def test_state_that_is_stepped_whole_takes_the_new_layout(stage, base):
    class Derived(torch.optim.AdamW if base == "torch" else distopt.AdamW):
        """A subclass is stepped whole, on one rank."""

    class Image(nn.Conv2d):
        def forward(self, tokens):
            pixels = torch.outer(tokens, torch.arange(12, device=tokens.device)).sin()
            return super().forward(pixels.view(-1, 3, 2, 2)).square().mean()

    def make(layout, seed):
        return Run(
            stage,
            lambda model: Derived(model.parameters(), lr=0.01, fused=True),
            seed=seed,
            build=lambda: Image(3, 4, 2).to(memory_format=layout),
        )

    first, second = make(torch.channels_last, 0).train(range(2)), make(torch.contiguous_format, 1)
    with shared_folder() as folder:
        distopt.save(folder, first.things)
        distopt.load(folder, second.things)
    assert_close(second.train([2]).state(), first.train([2]).state())


def net_that_saves(change):
    def hook(module, state, *_):
        state.update({key: change(value) for key, value in state.items()})

    model = Net()
    model.register_state_dict_post_hook(hook)
    return model


@case()
def test_a_state_dict_of_detached_weights_keeps_the_masters():
    options = {"build": lambda: net_that_saves(torch.detach), "dtype": torch.bfloat16}
    check_resumes(lambda seed: Run(2, seed=seed, **options))


@case()
def test_a_state_dict_of_copies_warns_that_it_loses_the_masters():
    run = Run(2, build=lambda: net_that_saves(torch.clone), dtype=torch.bfloat16)
    with shared_folder() as folder, pytest.warns(UserWarning, match="without their fp32 masters"):
        distopt.save(folder, run.things)


@case(stage=[1, 3])
def test_a_layer_frozen_after_wrapping_keeps_its_masters(stage):
    first, second = (Run(stage, seed=seed, dtype=torch.bfloat16) for seed in range(2))
    for run in (first.train(range(2)), second):
        run.model.blocks[0].requires_grad_(False)
    with shared_folder() as folder:
        distopt.save(folder, first.train([2]).things)
        distopt.load(folder, second.things)
    for run in (first, second):
        run.train([3]).model.blocks[0].requires_grad_(True)
    assert_identical(second.train([4]).state(), first.train([4]).state())


@case(stage=[None, 2])
def test_an_optimizers_hooks_run_before_a_save_and_after_a_load(stage):
    first, second, rates = Run(stage, sgd), Run(stage, sgd), []
    first.optimizer.register_state_dict_pre_hook(lambda o: o.param_groups[0].update(lr=0.5))
    second.optimizer.register_load_state_dict_post_hook(
        lambda optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    with shared_folder() as folder:
        distopt.save(folder, first.things)
        distopt.load(folder, second.things)
    assert rates == [0.5]


@case()
def test_hooks_that_need_a_wrappers_state_dict_are_not_skipped_in_silence():
    run = Run(2)
    run.optimizer.register_state_dict_post_hook(lambda _, saved: {**saved, "note": 1})
    with shared_folder() as folder, pytest.warns(UserWarning, match="edit its state dict"):
        distopt.save(folder, run.things)


def test_a_buffer_that_grows_loads_once_the_model_has_run(tmp_path):
    options = {"observer": MovingAveragePerChannelMinMaxObserver}
    first, second = FakeQuantize(**options), FakeQuantize(**options)
    first(torch.randn(3, 4))
    distopt.save(tmp_path, {"model": first})
    with pytest.raises(ValueError, match="run the model once first"):
        distopt.load(tmp_path, {"model": second})
    second(torch.randn(3, 4))
    distopt.load(tmp_path, {"model": second})
    assert_identical(second.state_dict(), first.state_dict())


def test_an_optimizer_that_refuses_its_state_leaves_the_scheduler_as_it_was(tmp_path):
    class Choosy(torch.optim.SGD):
        def load_state_dict(self, state_dict):
            raise ValueError("Not this one.")

    def make(seed):
        run = Run(None, lambda model: Choosy(model.parameters()), seed=seed).train([0])
        return {**run.things, "schedule": torch.optim.lr_scheduler.StepLR(run.optimizer, 1)}

    first, second = make(0), make(1)
    first["schedule"].last_epoch = 5
    distopt.save(tmp_path, first)
    with pytest.raises(ValueError, match="Not this one"):
        distopt.load(tmp_path, second)
    assert second["schedule"].last_epoch == 0
    assert_identical(second["model"].state_dict(), make(1)["model"].state_dict())
