"""What a loop does to the weights themselves: swaps them, resizes them, or keeps some in fp32."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distopt
from tests.ranks import Cases
from tests.zero.support import STAGES, Net, assert_close, assert_same, both, sgd

case = Cases(2)


def by_state_dict(side, look):
    kept = copy.deepcopy(side.model.state_dict())
    side.model.load_state_dict({name: value + 1 for name, value in kept.items()})
    look()
    side.model.load_state_dict(kept)


def through_data(side, look):
    with side.optimizer.gathered():
        kept = [param.detach().clone() for param in side.model.parameters()]
        for param in side.model.parameters():
            param.data.add_(1)
    look()
    with side.optimizer.gathered():
        for param, values in zip(side.model.parameters(), kept, strict=True):
            param.data.copy_(values)


@case.pairs(stage=STAGES, swap=[by_state_dict, through_data], variant=["plain", "offload", "ours"])
def test_weights_that_are_swapped_out_and_back_keep_their_masters(stage, swap, variant):
    def build(model):
        fused = {"fused": True} if variant == "ours" else {}
        return (distopt.AdamW if fused else torch.optim.AdamW)(model.parameters(), 1e-4, **fused)

    options = {"stage": stage, "dtype": torch.bfloat16, "offload": variant == "offload"}
    swapped, calm = (both(Net, build, precision=torch.float32, **options)[0] for _ in range(2))

    def look():
        with torch.no_grad():
            swapped.loss(0)
        swapped.optimizer.weight_norm()
        with tempfile.TemporaryDirectory() as mine:
            folder, plain = [mine], Net().bfloat16()
            dist.broadcast_object_list(folder)
            distopt.save(folder[0], {"model": swapped.model})
            distopt.load(folder[0], {"model": plain})
            dist.barrier()
        assert_close(plain.state_dict(), swapped.model.state_dict(), rtol=0, atol=0)

    for step in range(2):
        swapped.train([step])
        calm.train([step])
        swap(swapped, look)
    masters = [side.optimizer.unwrap().state_dict() for side in (swapped, calm)]
    assert_close(*masters, rtol=0, atol=0)


@case(stage=[0, 2])
def test_after_a_resize_unwrap_is_named_and_works(stage):
    zero, plain = both(lambda: nn.Embedding(4, 2), stage=stage)
    for side in (zero, plain):
        side.model.weight.sum().backward()
        side.finish_step()
        side.model.weight.data = torch.cat([side.model.weight.data] * 2)
    with pytest.raises(RuntimeError, match=r"is now \(8, 2\).*unwrap\(\)"):
        zero.optimizer.step()
    assert_close(zero.optimizer.unwrap().weight, plain.model.weight)
    with pytest.raises(ValueError, match=r"has the shape \(4, 2\)"):
        distopt.ZeroOptimizer(zero.model, zero.inner, stage=stage)
    distopt.ZeroOptimizer(zero.model, sgd(zero.model), stage=stage)


@case()
def test_a_cast_before_unwrap_keeps_the_masters():
    cast, calm = (both(precision=torch.float32, dtype=torch.bfloat16)[0] for _ in range(2))
    cast.model.float()
    assert_close(*(side.optimizer.unwrap().state_dict() for side in (cast, calm)), rtol=0, atol=0)


@case(stage=[1, 3])
def test_frozen_weights_on_one_memory_cannot_be_unfrozen(stage):
    model = Net().to(distopt.device())
    frozen = model.blocks[1].up.weight
    model.blocks[0].up.weight.requires_grad_(False).data = frozen.data
    optimizer = distopt.ZeroOptimizer(model, sgd(model), stage=stage)
    optimizer.step()
    frozen.requires_grad_(True)
    with pytest.raises(ValueError, match="on the same memory"):
        optimizer.step()


@case(to=["a slice", "another wrapper"])
def test_tying_through_data_raises(to):
    (zero, _), (other, _) = both(), both()
    source = (zero if to == "a slice" else other).model.blocks[0].up.weight
    zero.model.blocks[0].norm.weight.data = source.data[:7, 1]
    with pytest.raises(ValueError, match="on the same memory"):
        zero.optimizer.step()


@case(zeroed=[False, True])
def test_weighted_gradients_carry_over_to_a_new_wrapper(zeroed):
    zero, plain = both(stage=1)
    zero.optimizer.backward(zero.loss(0), weight=1)
    if zeroed:
        zero.optimizer.zero_grad(set_to_none=False)
    zero.optimizer = distopt.ZeroOptimizer(zero.model, zero.optimizer, stage=3)
    zero.optimizer.backward(zero.loss(1), weight=3)
    (plain.loss(1) if zeroed else (plain.loss(0) + 3 * plain.loss(1)) / 4).backward()
    for side in (zero, plain):
        side.finish_step()
    assert_same(zero, plain)


class Routed(nn.Module):
    _keep_in_fp32_modules_strict = ("gate.*weight",)
    _keep_in_fp32_modules = ("out",)

    def __init__(self):
        super().__init__()
        self.body, self.gate, self.out = (nn.Linear(2, 2, bias=False) for _ in range(3))


@case(stage=[1, 3], dtype=[torch.bfloat16, torch.float16])
def test_what_a_model_keeps_in_fp32_stays_so(stage, dtype):
    model = nn.ModuleDict({"inner": Routed(), "gate": nn.Linear(2, 2, bias=False)})
    estimate = distopt.estimate_memory(model, world_size=2, stage=stage, dtype=dtype)
    options = {"stage": stage, "dtype": dtype, "loss_scaler": distopt.LossScaler(1)}
    optimizer = distopt.ZeroOptimizer(model.to(distopt.device()), sgd(model), **options)
    kept = {name for name, param in model.named_parameters() if param.dtype == torch.float32}
    assert kept == {"inner.gate.weight", *["inner.out.weight"] * (dtype == torch.float16)}
    assert estimate.weights == optimizer.memory().weights


@case(keep=[False, True])
def test_an_edit_of_a_stage_3_state_dict_through_data_raises_unless_it_is_loaded(keep):
    zero, plain = both(stage=3)
    state = zero.model.state_dict() if keep else None
    (state or zero.model.state_dict())["head.bias"].data.add_(1)
    with pytest.raises(RuntimeError, match="head.bias was changed in place"):
        zero.loss(0)
    for side in (zero, plain):
        state = side.model.state_dict()
        side.loss(0)
        state["head.bias"].data.add_(1)
        side.model.load_state_dict(state)
        del state
        side.train()
    assert_same(zero, plain)
