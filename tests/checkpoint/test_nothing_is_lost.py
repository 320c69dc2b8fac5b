"""Failed loads, layers frozen after training, and ranks that differ in buffers or weights."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distopt
from distopt.checkpoint import loading, undo
from tests.checkpoint.support import (
    OPTIMIZERS,
    Run,
    assert_identical,
    barrier,
    manifest_of,
    shared_folder,
)
from tests.checkpoint.test_during_a_save import before_first, save_step
from tests.ranks import Cases
from tests.zero.support import STAGES, Net, adamw

pytestmark = pytest.mark.slow
case = Cases(world_size=2)

NEVER_TRAINED = {"blocks.1.up.weight", "blocks.1.up.bias"}


class Tracking(Net):
    """With a buffer that follows this rank's batches, and that the loss depends on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, tokens):
        self.centre = (self.centre + tokens.float().square().mean() / 50) / 2
        return super().forward(tokens) * (1 + self.centre)


def refuse_on_rank_1(*_):
    if distopt.rank() == 1:
        raise KeyError("Not this one.")


def check_fails_and_changes_nothing(make, culprit):
    """The reference is a twin that never tries to load."""
    run, twin = make(1).train([5]), make(1).train([5])
    with shared_folder() as folder:
        distopt.save(folder, make(0).train([0]).things)
        with culprit(run), pytest.raises(ValueError, match="refused its saved state.*Not this one"):
            distopt.load(folder, run.things)
    assert_identical(run.state(), twin.state())
    assert_identical(run.train([6]).state(), twin.train([6]).state())
    return run


@case(stage=[None, *STAGES])
def test_a_models_hook_that_raises_on_one_rank(stage):
    name = "adafactor" if stage == 1 else "adamw"
    options = {"dtype": torch.bfloat16, "offload": stage == 2, "sync_buffers": "none"}

    def meddle(model, _):
        model.note, model.centre = "loaded", model.centre + 1
        refuse_on_rank_1()

    def hook(run):
        # The other rank has no hook at all.
        model = run.model if distopt.rank() else nn.Identity()
        return model.register_load_state_dict_post_hook(meddle)

    run = check_fails_and_changes_nothing(
        lambda seed: Run(stage, OPTIMIZERS[name], seed=seed, build=Tracking, **options), hook
    )
    assert not hasattr(run.model, "note")


@case(stage=[None, 2])
def test_an_optimizers_hook_that_raises_on_one_rank(stage):
    def make(seed):
        scaler = distopt.DynamicLossScaler(init_scale=2 ** (seed + 1))
        return Run(stage, seed=seed, loss_scaler=scaler)

    check_fails_and_changes_nothing(
        make, lambda run: run.optimizer.register_load_state_dict_post_hook(refuse_on_rank_1)
    )


class Counting(torch.optim.AdamW):
    loads = 0

    def load_state_dict(self, state_dict):
        self.loads += 1
        for state in self.state.values():
            state["exp_avg"].zero_()
        super().load_state_dict(state_dict)
        refuse_on_rank_1()


@case()
def test_an_unknown_optimizer_that_raises_halfway():
    def two(model):
        first, *rest = model.parameters()
        return [torch.optim.AdamW([first]), Counting(rest)]

    run = check_fails_and_changes_nothing(
        lambda seed: Run(None, two, seed=seed), lambda _: nullcontext()
    )
    assert run.optimizer[1].loads == 0


@case()
def test_a_wrapper_inside_local_sgd_gets_its_masters_back():
    def make(seed):
        run = Run(1, seed=seed, dtype=torch.bfloat16)
        averager = distopt.PeriodicModelAverager(100, warmup_steps=100)
        run.optimizer = distopt.PostLocalSGDOptimizer(run.optimizer, averager)
        return run

    run = check_fails_and_changes_nothing(
        make, lambda run: run.optimizer.register_load_state_dict_post_hook(refuse_on_rank_1)
    )
    assert run.optimizer.averager.step == 2


@case(stage=[None, 3])
def test_nothing_is_copied_where_nothing_can_refuse(stage):
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    run = Run(stage, build=build, **({"units": [nn.Linear]} if stage else {}))
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.delattr(undo.Undo, "keep_weights")
        patch.delattr(undo.Undo, "keep_optimizers")
        distopt.save(folder, run.things)
        distopt.load(folder, run.things)


@case(first=[False, True])
def test_a_save_between_two_ranks_looks(first):
    def save_meanwhile():
        barrier()
        save_step(folder, 2)

    def open_and_tell(*arguments):
        found = original(*arguments)
        if not next(looks):
            barrier()
        return found

    original, looks, model = loading._open, itertools.count(), nn.Linear(3, 3)
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        if distopt.rank() == 1:
            before_first(patch, loading, "_open", save_meanwhile)
        else:
            patch.setattr(loading, "_open", open_and_tell)
            if not first:
                save_step(folder, 1)
        assert distopt.load(folder, {"model": model}) == {"step": 2}
    assert model.weight.unique().tolist() == [2]


@case(stage=[None, *STAGES])
def test_a_layer_trained_and_then_frozen_is_kept_across_resumes(stage):
    # Adagrad has state for a layer that it has never stepped.
    optimizer = OPTIMIZERS["adagrad"]

    def frozen_net():
        model = Net()
        model.blocks[0].requires_grad_(False)
        return model

    run = Run(stage, optimizer).train([0], rank=0)
    run.model.blocks[0].requires_grad_(False)
    expected = run.state()["weights"]
    # Only a plain run needs its optimizer to tell.
    things = {"model": run.model} if stage is not None else run.things
    with shared_folder() as folder:
        for _ in range(2):
            distopt.save(folder, things, frozen=False)
            assert manifest_of(folder)["things"]["model"]["left_out"].keys() == NEVER_TRAINED
            run = Run(stage, optimizer, build=frozen_net)
            things = {"model": run.model}
            distopt.load(folder, things)
    assert_identical(run.state()["weights"], expected)


@case(stage=[1, 3])
def test_a_layer_that_an_earlier_wrapper_trained_is_kept(stage):
    run = Run(stage).train([0])
    run.model.blocks[0].requires_grad_(False)
    run.optimizer = distopt.ZeroOptimizer(run.model, adamw(run.model), stage=stage)
    with shared_folder() as folder:
        distopt.save(folder, run.things, frozen=False)
        assert manifest_of(folder)["things"]["model"]["left_out"].keys() == NEVER_TRAINED


@case()
def test_state_that_only_one_rank_holds_keeps_a_layer():
    run = Run(None, lambda m: distopt.ZeroRedundancyOptimizer(m.parameters(), torch.optim.AdamW))
    run.train([0], rank=0).model.blocks[0].requires_grad_(False)
    with shared_folder() as folder:
        distopt.save(folder, run.things, frozen=False)
        assert manifest_of(folder)["things"]["model"]["left_out"].keys() == NEVER_TRAINED


@case(stage=[1, 3], frozen=[False, True])
def test_each_rank_gets_its_own_buffers_back(stage, frozen):
    def make(seed):
        optimizer = (lambda _: None) if frozen else adamw
        return Run(stage, optimizer, seed=seed, build=Tracking, sync_buffers="none")

    first, second, alone = make(0), make(1), Tracking()
    first.model.centre.fill_(distopt.rank() + 1)
    with shared_folder() as folder:
        distopt.save(folder, first.things)
        distopt.load(folder, second.things)
        with pytest.warns(UserWarning, match="buffers of .* get those of rank 0"):
            distopt.load(folder, {"model": alone}, collective=False)
        distopt.export(folder, folder / str(distopt.rank()))
        assert load_file(folder / str(distopt.rank()))["centre"] == alone.centre == 1
    assert second.model.centre == distopt.rank() + 1
    if not frozen:
        assert_identical(second.train(range(2)).state(), first.train(range(2)).state())


@case()
def test_an_earlier_wrapper_of_the_frozen_model_has_no_say():
    run, plain = Run(1, lambda _: None, build=Tracking), Run(seed=1, build=Tracking)
    earlier = run.optimizer
    options = {"stage": 1, "dtype": torch.bfloat16, "sync_buffers": "none"}
    run.model.requires_grad_(True)
    run.optimizer = distopt.ZeroOptimizer(run.model, adamw(run.model), **options)
    with shared_folder() as folder:
        distopt.save(folder, run.train([0]).things)
        distopt.load(folder, plain.things)
    assert_identical(plain.state(), run.state())
    del earlier


@case(mode=["none", "mean", "rank0"])
def test_buffers_that_have_drifted_load_as_the_error_advises(mode):
    optimizer = (lambda _: None) if mode == "mean" else adamw
    first = Run(2, optimizer, build=Tracking)
    second = Run(2, optimizer, build=Tracking, sync_buffers=mode)
    first.model.centre.fill_(distopt.rank() + 1)
    with shared_folder() as folder:
        with pytest.raises(RuntimeError, match="has written its checkpoint.*centre.*sync_buffers"):
            distopt.save(folder, first.things)
        distopt.load(folder, second.things)
    assert second.model.centre == {"none": distopt.rank() + 1, "mean": 1.5, "rank0": 1}[mode]


@case(dtype=[None, torch.bfloat16])
def test_weights_that_have_drifted_load_as_the_error_advises(dtype):
    run, plain = Run(0, dtype=dtype).train(range(3)), Run(seed=1)
    run.model.head.bias.data.fill_(distopt.rank() + 1)
    with pytest.warns(RuntimeWarning, match="the ranks differ in their weights"):
        expected = copy.deepcopy(run.state())
    expected["weights"]["head.bias"].fill_(1)
    with shared_folder() as folder:
        with pytest.raises(RuntimeError, match="has written its checkpoint.*head.bias"):
            distopt.save(folder, run.things)
        with pytest.raises(ValueError, match="into the plain model.*wrap the model"):
            distopt.load(folder, run.things)
        distopt.load(folder, plain.things)
        plain.optimizer = distopt.ZeroOptimizer(plain.model, plain.optimizer, stage=0, dtype=dtype)
        distopt.save(folder, plain.things)
        distopt.load(folder, run.things)
    assert_identical(run.state(), expected)


@case(stage=[0, 2])
def test_a_load_mends_ranks_that_have_drifted(stage):
    def build():
        model = Net()
        model.register_buffer("count", torch.zeros(()))
        return model

    run, twin = (Run(stage, build=build).train([0]) for _ in range(2))
    with shared_folder() as folder:
        distopt.save(folder, run.things)
        run.model.count.add_(distopt.rank())
        run.model.head.bias.data.add_(distopt.rank())
        run.model.blocks[1].up.bias.data.add_(distopt.rank())
        with pytest.raises(RuntimeError, match="differ"):
            run.train(range(1, 5))
        run.optimizer.zero_grad()
        distopt.load(folder, run.things)
    assert_identical(run.train(range(1, 4)).state(), twin.train(range(1, 4)).state())
