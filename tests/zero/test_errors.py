"""Bad input raises on every rank, names the cause, and loses nothing."""

import re
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import distopt
from distopt import ZeroOptimizer
from tests.ranks import Cases, environment
from tests.zero.support import STAGES, Net, adamw, assert_close, assert_same, batch, both, sgd

case = Cases(2)


class GlobalNorm(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([param.grad for param in params])
        for param in params:
            param -= 0.1 * param.grad / norm


def share_memory(model):
    model.blocks[0].up.weight.data = model.blocks[2].up.weight.data
    return {}


def lazy(model):
    model.extra = nn.LazyLinear(3)
    return {}


# What to pass in place of the good arguments, and what the error must say.
MISTAKES = {
    "stage": (lambda m: {"stage": 4}, "stage is 4. Pass 0"),
    "stage as text": (lambda m: {"stage": "2"}, "stage is '2'"),
    "dtype": (lambda m: {"dtype": torch.int8}, "dtype is torch.int8"),
    "reduce_dtype": (lambda m: {"reduce_dtype": "bf16"}, "reduce_dtype is 'bf16'"),
    "bucket_mb": (lambda m: {"bucket_mb": 0}, "bucket_mb is 0"),
    "offload": (lambda m: {"offload": "cpu"}, "offload is 'cpu'"),
    "max_grad_norm": (lambda m: {"max_grad_norm": -1}, "max_grad_norm is -1"),
    "loss_scaler": (lambda m: {"loss_scaler": torch.GradScaler("cpu")}, "DynamicLossScaler"),
    "swapped": (lambda m: {"model": sgd(m), "optimizer": m}, "nn.Module first"),
    "class": (lambda m: {"optimizer": optim.SGD}, "an optimizer that you have built"),
    "empty list": (lambda m: {"optimizer": []}, "empty list"),
    "no parameters": (lambda m: {"model": nn.ReLU()}, "has no parameters"),
    "outside": (lambda m: {"optimizer": sgd(nn.Linear(2, 3))}, "(3, 2) that is not in the model"),
    "twice": (lambda m: {"optimizer": [sgd(m), sgd(m.head)]}, "embedding.weight is given twice"),
    "lbfgs": (lambda m: {"optimizer": optim.LBFGS(m.parameters())}, "LBFGS can't be sharded"),
    "sparse": (lambda m: {"optimizer": optim.SparseAdam(m.parameters())}, "SparseAdam can't"),
    "coupled": (lambda m: {"optimizer": GlobalNorm(m.parameters())}, "GlobalNorm can't be"),
    "untied": (share_memory, "two parameters on the same memory"),
    "lazy": (lazy, "extra.weight is lazy"),
}


@case(mistake=MISTAKES, on=["every rank", "rank 1"])
def test_a_bad_argument(mistake, on):
    change, message = MISTAKES[mistake]
    model = Net().to(distopt.device())
    arguments = {"model": model, "optimizer": sgd(model), "stage": 3}
    if on == "every rank" or distopt.rank() == 1:
        arguments |= change(model)
    expected = model(batch(0, 0))
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        ZeroOptimizer(**arguments)
    assert_close(model(batch(0, 0)), expected)


@case()
def test_a_model_in_ddp_is_refused():
    model = nn.parallel.DistributedDataParallel(Net().to(distopt.device()))
    with pytest.raises(TypeError, match="Pass the plain model"):
        ZeroOptimizer(model, sgd(model))


@case()
def test_an_optimizer_that_couples_tensors_works_at_stage_0():
    zero, plain = both(Net, lambda model: GlobalNorm(model.parameters()), stage=0)
    zero.train()
    plain.train()
    assert_same(zero, plain)


def warmed_up(model):
    optimizer = adamw(model)
    model(batch(0, 0)).backward()
    optimizer.step()
    return {"optimizer": optimizer}


DIFFERENCES = {
    "stage": (lambda m: {"stage": 2}, "stage is 1 on rank 0; 2 on rank 1"),
    "shape": (lambda m: m.add_module("unused", nn.Linear(3, 4)), r"unused.weight is \(5, 3\) on"),
    "layer": (lambda m: m.add_module("more", nn.Linear(1, 1)), "more.weight is missing on rank 0"),
    "frozen": (lambda m: m.head.bias.requires_grad_(False).data.zero_().tolist() and {}, "frozen"),
    "dtype": (lambda m: m.double() and {}, "torch.float64 on"),
    "rate": (lambda m: {"optimizer": optim.AdamW(m.parameters(), 0.5)}, "lr in group 0 is 0.01"),
    "class": (lambda m: {"optimizer": sgd(m)}, "AdamW on rank 0; SGD on rank 1"),
    "order": (lambda m: {"optimizer": adamw(nn.ParameterList([*m.parameters()][::-1]))}, "list"),
    "state": (warmed_up, "Load the same state on every rank"),
}


@case(difference=DIFFERENCES)
def test_ranks_that_differ_at_the_start(difference):
    change, message = DIFFERENCES[difference]
    model = Net().to(distopt.device())
    changed = (change(model) or {}) if distopt.rank() == 1 else {}
    with pytest.raises(RuntimeError, match=message):
        ZeroOptimizer(model, **{"optimizer": adamw(model), **changed})


@case(stage=STAGES)
def test_ranks_with_different_rates_raise_and_can_go_on(stage):
    zero, plain = both(stage=stage)
    zero.loss(0).backward()
    group = zero.optimizer.param_groups[0]
    rate, group["lr"] = group["lr"], 0.5 + distopt.rank()
    with pytest.raises(RuntimeError, match="lr in group 0 is 0.5 on rank 0; 1.5 on rank 1"):
        zero.optimizer.step()
    group["lr"] = rate
    zero.finish_step()
    plain.train([0])
    assert_same(zero, plain)


LATER_DIFFERENCES = {
    "freezing": (lambda side: side.model.head.bias.requires_grad_(False), "require gradients"),
    "zero_grad": (lambda side: side.model.zero_grad(), "Call zero_grad"),
    "scaling": (lambda side: side.model.head.bias.grad.div_(7), "weight=tokens"),
    "state_dict": (lambda side: side.optimizer.state_dict(), r"state_dict\(\) on rank 1"),
    "backward": (lambda side: side.loss(1).backward(), "different calls"),
    "clipping": (lambda side: side.optimizer.clip_grad_norm_(1.0), "different calls"),
}


@case(stage=STAGES, difference=LATER_DIFFERENCES)
def test_something_done_on_one_rank_only(stage, difference):
    deed, message = LATER_DIFFERENCES[difference]
    zero, _ = both(stage=stage)
    zero.loss(0).backward()
    with pytest.raises(RuntimeError, match=message):
        if distopt.rank() == 1:
            deed(zero)
        zero.optimizer.step()


@case(stage=[0, 1, 2])
def test_weights_that_one_rank_has_changed(stage):
    zero, _ = both(stage=stage)
    zero.train([0])
    if distopt.rank() == 0:
        nn.init.zeros_(zero.model.head.bias)
    with pytest.raises(RuntimeError, match="differ in their weights"):
        zero.train([1])


@case(stage=[1, 3])
def test_a_state_dict_that_does_not_fit_changes_nothing(stage):
    zero, plain = both(Net, adamw, stage=stage)
    zero.train()
    plain.train()
    own, other = zero.optimizer.state_dict(), zero.optimizer.state_dict()
    other["state"][2]["exp_avg"] = torch.zeros(99)
    own["state"][2]["exp_avg"] += distopt.rank()
    attempts = {
        "only rank 0 has it": zero.optimizer.state_dict(to=0),
        "groups have": adamw(nn.Linear(2, 2)).state_dict(),
        r"has the shape \(99,\)": other,
        "Load the same state": own,
    }
    for message, saved in attempts.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            zero.optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="to is 2"):
        zero.optimizer.state_dict(to=2)
    with pytest.raises(ValueError, match="not in the model"):
        zero.optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})
    assert_same(zero, plain)


@case(weight=[-1, float("nan"), "3", [1, 2]])
def test_a_bad_weight_on_one_rank(weight):
    zero, _ = both()
    with pytest.raises(ValueError, match="Pass one finite number"):
        zero.optimizer.backward(zero.loss(0), weight=weight if distopt.rank() else 1)


@case()
def test_weighted_and_unweighted_calls_do_not_mix():
    zero, _ = both()
    zero.loss(0).backward()
    with pytest.raises(RuntimeError, match="with and without weight="):
        zero.optimizer.backward(zero.loss(1), weight=3)


@case()
def test_batch_norm_is_warned_of_once():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)).to(distopt.device())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = ZeroOptimizer(model, sgd(model))
        for _ in range(2):
            model(torch.randn(4, 3, device=distopt.device())).sum().backward()
            optimizer.step()
    assert ["SyncBatchNorm" in str(each.message) for each in caught] == [True]
    assert caught[0].filename == __file__


@case()
def test_an_unknown_transport():
    with environment(DISTOPT_TRANSPORT="pigeon"), pytest.raises(ValueError, match="'pigeon'"):
        both()


def call_alone(when_others, transport):
    with environment(DISTOPT_TRANSPORT=transport):
        zero, _ = both()
    if distopt.rank() == 1:
        return dist.barrier() if when_others == "wait" else None
    with environment(DISTOPT_TIMEOUT=2), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(RuntimeError) as error:
            zero.optimizer.state_dict()
    if when_others == "wait":
        dist.barrier()
    return str(error.value), [str(each.message) for each in caught]


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_a_call_that_only_one_rank_makes_warns_and_then_raises(transport):
    (error, (warning,)), _ = distopt.launch(call_alone, "wait", transport, world_size=2)
    for message in (warning, error):
        assert "for rank 1 at optimizer.state_dict(), which every rank must call" in message


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_a_call_after_the_other_rank_has_returned_raises(transport):
    (error, _), _ = distopt.launch(call_alone, "return", transport, world_size=2)
    assert "optimizer.state_dict()" in error
    assert "Every rank must make the same calls" in error


def test_wrapping_on_one_rank_only_raises_when_the_other_returns():
    def wrap_alone():
        return both() if distopt.rank() == 0 else time.sleep(0.1)

    with pytest.raises(distopt.WorkerError, match=r"Rank 1 ended without calling ZeroOptimizer"):
        distopt.launch(wrap_alone, world_size=2, timeout=60)


def test_a_rank_of_torchrun_without_a_group_does_not_train_alone():
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost"}
    with environment(**variables), pytest.raises(RuntimeError, match=r"distopt.init\(\)"):
        both()


class NoDecayTable(optim.SGD):
    def __init__(self, params, key):
        super().__init__(params)
        self.no_decay = {key(param) for param in self.param_groups[0]["params"] if param.dim() < 2}


@pytest.mark.parametrize("key", [id, lambda param: param], ids=["id", "parameter"])
def test_an_optimizer_with_a_table_of_its_parameters_is_refused(key):
    with pytest.raises(TypeError, match="'no_decay' looks parameters up by identity"):
        both(Net, lambda model: NoDecayTable(model.parameters(), key))


class FlagsInState(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        for param in self.param_groups[0]["params"]:
            self.state[param]["is_matrix"] = param.dim() == 2

    def step(self):
        for param in self.param_groups[0]["params"]:
            if self.state[param]["is_matrix"] and param.grad is not None:
                param.data -= 0.1 * param.grad


@case()
def test_settings_that_a_constructor_puts_in_the_state_work():
    zero, plain = both(Net, lambda model: FlagsInState(model.parameters()))
    zero.train()
    plain.train()
    assert_same(zero, plain)


@pytest.mark.parametrize("second", ["none", "its own", "the same"])
def test_one_loss_through_two_models_needs_one_scaler(second):
    scaler = distopt.LossScaler(8)
    other = {"none": None, "its own": distopt.LossScaler(8), "the same": scaler}[second]
    (first, _), (zero, plain) = both(loss_scaler=scaler), both(loss_scaler=other)
    first.optimizer.backward(first.loss(0) + zero.loss(0))
    first.finish_step()
    if other is not scaler:
        with pytest.raises(RuntimeError, match="Pass the same scaler to both"):
            zero.optimizer.step()
        zero.optimizer.zero_grad()
        zero.optimizer.backward(zero.loss(0))
    zero.finish_step()
    plain.train([0])
    assert_same(zero, plain)
