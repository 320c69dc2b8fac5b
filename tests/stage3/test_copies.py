"""Weights on their way out of a wrapped model, and into it: full values or an error."""

import copy
import gc
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distopt
from tests import transports
from tests.stage3.support import (
    DIFFERENT_WEIGHTS,
    IN_SHARDS,
    assert_equal,
    case,
    gathered,
    whole,
)
from tests.zero.support import STAGES, Net, assert_close, assert_same, batch, both, compare, sgd

pytestmark = pytest.mark.slow


def other_weights(seed=1):
    torch.manual_seed(seed)
    return Net().double()


@case(stage=STAGES)
def test_state_dicts_of_the_model_and_its_parts(stage):
    def loop(side):
        model, seen = side.model, []
        for step in range(2):
            side.train([step])
            for part in (model, model.blocks, model.blocks[1], model.blocks[1].up, model.head):
                seen.append(copy.deepcopy(part.state_dict(prefix="part.")))
        state = model.state_dict()
        assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
        assert all(type(each) is torch.Tensor for each in state.values())
        return seen

    with transports.using("strict"):
        compare(loop, stage=stage)


@case(stage=STAGES)
def test_a_saved_layer_carries_no_bucket_along(stage):
    zero, _ = both(stage=stage, bucket_mb=1)
    states = [zero.model.head.state_dict()]
    with zero.optimizer.gathered():
        states.append(zero.model.head.state_dict())
    assert all(t.untyped_storage().nbytes() == t.nbytes for s in states for t in s.values())


@case(stage=STAGES, offload=[False, True])
def test_loading_after_wrapping(stage, offload):
    def loop(side):
        model = side.model
        model.load_state_dict(other_weights(1).state_dict())
        side.train([0])
        model.blocks[1].load_state_dict(other_weights(2).blocks[1].state_dict())
        model.blocks[2].up.load_state_dict(other_weights(3).blocks[2].up.state_dict())
        side.train([1])
        keys = model.load_state_dict({"head.bias": torch.ones(11), "other": 0}, strict=False)
        assert keys.unexpected_keys == ["other"] and "head.bias" not in keys.missing_keys
        side.train([2])

    with transports.using("strict"):
        compare(loop, stage=stage, offload=offload)


@case(stage=STAGES)
def test_loading_reaches_16_bit_masters(stage):
    zero, _ = both(precision=torch.float32, stage=stage, dtype=torch.bfloat16)
    zero.train()
    state = other_weights().bfloat16().float().state_dict()
    zero.model.load_state_dict(state)
    unwrapped = zero.optimizer.unwrap().bfloat16().float()
    assert_equal(unwrapped.state_dict(), state)


@case(stage=STAGES, part=["", "blocks.1.up"])
def test_ranks_that_load_different_weights_raise(stage, part):
    zero, _ = both(stage=stage)
    zero.train([0])
    state = other_weights(distopt.rank()).get_submodule(part).state_dict()
    with pytest.raises(RuntimeError, match=DIFFERENT_WEIGHTS):
        zero.model.get_submodule(part).load_state_dict(state)
        zero.train([1])


@case()
def test_loading_by_assignment_is_refused():
    zero, plain = both(stage=3)
    with pytest.raises(ValueError, match="Leave assign out"):
        zero.model.load_state_dict(other_weights().state_dict(), assign=True)
    assert_same(zero, plain)


@case(call=["state_dict", "load_state_dict"])
def test_a_call_that_failed_halfway_leaves_nothing_stale(call):
    def fail(*_):
        raise KeyError

    def loop(side):
        model = side.model
        hook = getattr(model.blocks[2].up, f"register_{call}_pre_hook")(fail)
        with pytest.raises(KeyError):
            model.load_state_dict(model.state_dict())
        hook.remove()
        model.load_state_dict(other_weights().state_dict())
        assert_equal(model.state_dict(), other_weights().state_dict())
        assert not side.is_zero or whole(model) == set()
        side.train()

    compare(loop, stage=3)


@case(ranks=[(1,), (0, 1)])
def test_an_edit_through_a_state_dict_raises_unless_it_is_loaded(ranks):
    def loop(side):
        state = side.model.state_dict()
        state["blocks.0.up.bias"].add_(1)
        side.model.load_state_dict(state)
        side.train()

    zero, _ = compare(loop, stage=3)
    with pytest.raises(RuntimeError, match=r"blocks.0.up.bias.*state_dict.*copy.*gathered"):
        for name, weight in zero.model.state_dict().items():
            if name == "blocks.0.up.bias" and distopt.rank() in ranks:
                weight.add_(1)
        zero.train([0])
    zero.train([0])


def set_items(weight):
    target = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
    target[:] = weight
    return target


READS = {
    "data": lambda weight: weight.data,
    "detach": lambda weight: weight.detach(),
    "clone": lambda weight: weight.clone(),
    "float": lambda weight: weight.float(),
    "tolist": lambda weight: torch.tensor(weight.tolist(), dtype=torch.float64),
    "numpy": lambda weight: torch.from_numpy(weight.numpy(force=True)),
    "index": lambda weight: weight[0],
    "cat": lambda weight: torch.cat([weight]),
    "keyword": lambda weight: torch.abs(input=weight),
    "foreach": lambda weight: torch._foreach_mul([weight], 2),
    "copy_": lambda weight: torch.zeros_like(weight).copy_(weight),
    "setitem": set_items,
    "vector": lambda weight: nn.utils.parameters_to_vector([weight]),
    "parameter": nn.Parameter,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
}


@case(read=READS)
def test_a_dropped_weight_raises_however_it_is_read(read):
    zero, _ = both(stage=3)
    with pytest.raises(RuntimeError, match=f"blocks.0.up.weight {IN_SHARDS}"):
        READS[read](zero.model.blocks[0].up.weight)


def assigned(weight):
    other = torch.zeros_like(weight)
    other.data = weight
    return other


def unchecked(weight):
    with torch._C.DisableTorchFunction():
        return weight.clone()


def scripted(weight):
    return torch.jit.CompilationUnit("def double(x):\n  return x + x\n").double(weight)


# None of these asks the parameter's class.
READS_IN_CPP = {
    "assigned": assigned,
    "new_tensor": lambda weight: torch.zeros(1).new_tensor(weight),
    "its own new_tensor": lambda weight: weight.new_tensor(weight),
    "tensor": torch.tensor,
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.complex64),
    "asarray": lambda weight: torch.asarray(weight, copy=True, requires_grad=False),
    "subclass": lambda weight: torch.Tensor._make_subclass(nn.Parameter, weight),
    "fill value": lambda weight: torch.full_like(weight, weight),
    "unchecked": unchecked,
    "scripted": scripted,
}


@case(dtype=[torch.float32, torch.int8])
def test_a_read_in_cpp_raises_too(dtype):
    model = nn.ParameterDict({"scale": nn.Parameter(torch.ones((), dtype=dtype), False)})
    optimizer = distopt.ZeroOptimizer(model, None, stage=3, device=distopt.device())
    warnings.simplefilter("ignore")
    for read in READS_IN_CPP.values():
        with pytest.raises(RuntimeError, match=f"scale {IN_SHARDS}"):
            read(model.scale).tolist()
        with optimizer.gathered():
            assert read(model.scale).tolist() == (2 if read is scripted else 1)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(model.scale)
    assert model.scale.new_tensor([3]).tolist() == [3]
    assert torch.ones_like(input=model.scale).dtype == dtype


@case()
def test_ddp_is_named_as_the_cause():
    zero, plain = both(stage=3)
    with pytest.raises(RuntimeError, match="Take DistributedDataParallel out"):
        nn.parallel.DistributedDataParallel(zero.model)
    zero.train()
    plain.train()
    assert_same(zero, plain)


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@case(stage=STAGES, by_file=[False, True])
def test_a_copy_of_the_model_is_plain_and_apart(stage, by_file):
    duplicate = through_a_file if by_file else copy.deepcopy
    zero, plain = both(stage=stage)
    zero.loss(0).backward()
    if stage == 3:
        with pytest.raises(RuntimeError, match=IN_SHARDS):
            duplicate(zero.model)
    with gathered(zero if stage == 3 else plain):
        twin = duplicate(zero.model)
    zero.finish_step()
    if distopt.rank() == 0:
        assert_equal(twin.state_dict(), plain.model.state_dict())
        twin.load_state_dict(plain.model.state_dict())
        for model in (twin, plain.model):
            model(batch(1, 0)).backward()
        assert_equal(twin.head.weight.grad, plain.model.head.weight.grad)


@case(stage=STAGES)
def test_a_moving_average(stage):
    def loop(side):
        needs_gathering = side.is_zero and stage == 3
        with gathered(side):
            average = AveragedModel(side.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        for step in range(3):
            side.train([step])
            if needs_gathering:
                with pytest.raises(RuntimeError, match=IN_SHARDS):
                    average.update_parameters(side.model)
            with gathered(side if needs_gathering else plain):
                average.update_parameters(side.model)
        return average.state_dict()

    zero, plain = both(stage=stage)
    assert_close(loop(zero), loop(plain))


class WithoutDistopt(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("distopt"), name
        return super().find_class(module, name)


@case.pairs(stage=STAGES, dtype=[None, torch.bfloat16], device=[None, "cpu"])
def test_unwrap_leaves_a_plain_model(stage, dtype, device):
    zero, plain = both(precision=torch.float32, stage=stage, dtype=dtype)
    zero.train()
    expected = copy.deepcopy(zero.model.state_dict())
    zero.loss(3).backward()
    zero.optimizer.zero_grad()
    model = zero.optimizer.unwrap(device=device)
    with pytest.raises(RuntimeError, match="has been unwrapped"):
        zero.optimizer.step()
    assert model is zero.model and model.head.weight is model.embedding.weight
    for param, original in zip(model.parameters(), plain.model.parameters(), strict=True):
        assert (type(param), param.dtype, param.grad) == (nn.Parameter, torch.float32, None)
        assert param.device == torch.device(device or distopt.device())
        assert param.requires_grad == original.requires_grad
        assert param.untyped_storage().nbytes() == param.nbytes
        assert param.untyped_storage().resizable()
        assert not param._post_accumulate_grad_hooks
    assert not any(v for m in model.modules() for name, v in vars(m).items() if "hook" in name)
    WithoutDistopt(io.BytesIO(pickle.dumps(model))).load()
    assert_equal({k: v.to(dtype) for k, v in model.state_dict().items()}, expected)

    # One rank trains on alone, with a plain optimizer.
    if distopt.rank() == 0:
        plain.model.load_state_dict(model.to(distopt.device()).state_dict())
        zero.optimizer, plain.ranks = sgd(model), [0]
        zero.train()
        plain.train()
        assert_same(zero, plain)


class Scorer(Net):
    """Returns a score for each token."""

    def forward(self, x):
        x = x if x.is_floating_point() else self.embedding(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x).log_softmax(-1)


def distillation(student, teacher, tokens):
    with torch.no_grad():
        target = teacher(tokens)
    return nn.functional.kl_div(student(tokens), target, reduction="batchmean", log_target=True)


def preference(policy, reference, tokens):
    chosen, rejected = (policy(t)[:, 0] - reference(t)[:, 0] for t in (tokens, tokens.flip(0)))
    return -nn.functional.logsigmoid(chosen - rejected).mean()


def through_the_critic(maker, critic, tokens):
    return critic(maker(tokens)[:, :7])[:, 0].mean()


LOSSES = {each.__name__: each for each in (distillation, preference, through_the_critic)}


@case.pairs(stage=[1, 3], frozen_stage=[0, 3], loss=LOSSES, kept=[True, False])
def test_a_frozen_model_beside_a_trained_one(stage, frozen_stage, loss, kept):
    torch.manual_seed(1)
    plain = Scorer().to(distopt.device(), torch.float64).requires_grad_(False)
    # The wrapper gives every rank the weights of rank 0.
    torch.manual_seed(1 + distopt.rank())
    frozen = Scorer().to(distopt.device(), torch.float64)

    def loop(side):
        other = frozen if side.is_zero else plain
        for step in range(3):
            side.mean(lambda r, s=step: LOSSES[loss](side.model, other, batch(s, r))).backward()
            side.finish_step()

    with transports.using("strict"):
        wrapper = distopt.ZeroOptimizer(frozen, None, stage=frozen_stage)
        memory = wrapper.memory()
        if not kept:
            del wrapper
            gc.collect(0)
        compare(loop, Scorer, stage=stage)
    assert (memory.gradients, memory.optimizer) == (0, 0)
    assert (whole(frozen) == set()) == (frozen_stage == 3)
    assert not any(param.requires_grad or param.grad is not None for param in frozen.parameters())
    assert_equal(frozen.state_dict(), plain.state_dict())
