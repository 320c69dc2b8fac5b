"""Ranks never stay apart: what they should hold alike is evened out, or all of them raise."""

import copy
import gc
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import distopt
from distopt import ZeroOptimizer
from distopt.comm import drift, summaries
from distopt.zero import core
from distopt.zero.guards import grad_proxy
from tests.ranks import Cases
from tests.zero.optimizers import Noisy
from tests.zero.support import STAGES, Net, Side, assert_close, assert_same, batch, both, sgd

case, on_three = Cases(2), Cases(3)


def by_rank(value):
    values = [None] * distopt.world_size()
    dist.all_gather_object(values, value)
    return values


def steps_until_it_raises(side, match, limit=300):
    with pytest.raises(RuntimeError, match=match):
        for step in range(limit):
            side.train([step])
    return step + 1


@case(name=["blocks.0.up.weight", "blocks.1.up.weight"], when=[0, 1, 3])
def test_an_edit_through_data_at_stage_0_raises(name, when):
    zero, _ = both(stage=0)
    zero.train(range(when))
    zero.model.get_parameter(name).data[0, 0] += distopt.rank()
    assert when + steps_until_it_raises(zero, f"{name}.*gathered") <= 16 + drift.MAX_LAG
    assert steps_until_it_raises(zero, name) <= 1 + drift.MAX_LAG
    zero.optimizer = ZeroOptimizer(zero.model, sgd(zero.model), stage=0)
    zero.train()
    assert_close(*by_rank(zero.model.state_dict()), rtol=0, atol=0)


@case(stage=[0, 1, 2])
def test_a_forward_that_initialises_a_layer_raises_in_the_first_step(stage):
    zero, _ = both(stage=stage)
    zero.optimizer.weight_norm()  # an earlier comparison must not count as that of the first step
    zero.model.blocks[0].norm.bias.data.fill_(distopt.rank())
    assert steps_until_it_raises(zero, "blocks.0.norm.bias") == 1


@case(stage=STAGES)
def test_an_optimizer_that_draws_random_numbers(stage):
    zero, _ = both(optimizer=lambda model: Noisy(model.parameters(), lr=0.1), stage=stage)
    torch.manual_seed(distopt.rank())
    if stage == 0:
        assert steps_until_it_raises(zero, "random numbers") <= 2 + drift.MAX_LAG
    else:
        zero.train()
        assert_close(*by_rank(zero.model.state_dict()), rtol=0, atol=0)


@case(stage=[1, 3])
def test_a_new_layer_that_is_stepped_by_hand_raises(stage):
    zero, _ = both(stage=stage)
    zero.model.gain = nn.Parameter(torch.ones((), device=distopt.device()))
    with pytest.raises(RuntimeError, match="gain.*add_param_group"):
        for step in range(2 + drift.MAX_LAG):
            (zero.loss(step) * zero.model.gain).backward()
            zero.model.gain.data -= 0.1 * zero.model.gain.grad
            zero.finish_step()


@case()
def test_a_save_finishes_before_it_raises():
    zero, _ = both(stage=0)
    zero.train()
    zero.model.head.bias.data += distopt.rank()
    with tempfile.TemporaryDirectory() as mine:
        folder = by_rank(mine)[0]
        with pytest.raises(RuntimeError, match="has written.*head.bias"):
            distopt.save(folder, {"model": zero.model, "optimizer": zero.optimizer, "step": 3})
        plain = Net().to(distopt.device(), torch.float64)
        assert distopt.load(folder, {"model": plain}) == {"step": 3}
        assert_close(plain.state_dict(), zero.model.state_dict(), rtol=0, atol=0)
        dist.barrier()
    with pytest.warns(RuntimeWarning, match="head.bias"):
        assert zero.optimizer.state_dict()["state"]
    with pytest.raises(RuntimeError, match="head.bias"):
        zero.optimizer.unwrap()


@case(what=["lr", "factor"])
def test_a_scalar_that_the_host_may_not_read_is_compared_too(what):
    def is_readable(value):
        return not torch.is_tensor(value)

    zero, _ = both(stage=2)
    with pytest.MonkeyPatch.context() as patch:
        for module in (summaries, core, grad_proxy):
            patch.setattr(module, "is_readable", is_readable)

        def train(scalar):
            for step in range(1 + drift.MAX_LAG):
                zero.loss(step).backward()
                if what == "lr":
                    zero.optimizer.param_groups[0]["lr"] = scalar
                else:
                    zero.model.head.bias.grad.mul_(scalar)
                zero.finish_step()

        train(torch.tensor(0.01))
        with pytest.raises(RuntimeError, match="a learning rate, or a factor"):
            train(torch.tensor(0.01 + distopt.rank()))


@pytest.mark.parametrize("size", [3, 100_003])
@pytest.mark.parametrize("place", [0, 1, -1])
def test_the_quick_sums_see_one_bit(size, place, device):
    tensors = [torch.ones(5, device=device), torch.ones(size + 1, device=device).bfloat16()[1:]]
    before = torch.stack(drift.quick_sums(tensors))
    assert torch.equal(before, torch.stack(drift.quick_sums(copy.deepcopy(tensors))))
    tensors[1].view(torch.int16)[place] ^= 1
    assert not torch.equal(before, torch.stack(drift.quick_sums(tensors)))


# Buffers


class Centred(nn.Module):
    """Its forward reads a moving average of its own outputs, as DINO's does."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 4)
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf, 1e-30]))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.learns = True

    def forward(self, tokens):
        x = self.embedding(tokens)
        self.cache = x.detach()[: 1 + distopt.rank()]
        loss = (x - self.centre - 1).square().mean()
        if self.learns:
            self.centre = self.centre.lerp(x.detach().mean(0), 0.1)
        return loss


def train_on_whole_batches(plain, steps):
    for step in steps:
        plain.model(torch.cat([batch(step, rank) for rank in plain.ranks])).backward()
        plain.finish_step()


@case(stage=STAGES, slow_rank=[None, 1])
def test_a_buffer_raises_within_two_steps_of_coming_to_differ(stage, slow_rank):
    zero, _ = both(Centred, stage=stage)
    with pytest.MonkeyPatch.context() as patch:
        if distopt.rank() == slow_rank:
            patch.setattr(drift._Sample, "has_arrived", lambda _: False)
        zero.model.learns = False
        zero.train(range(5))
        zero.model.learns = True
        steps = steps_until_it_raises(zero, "centre.*sync_buffers")
    assert steps == 3 if slow_rank else steps <= 3


@on_three(stage=[0, 3], precision=[torch.float32])
def test_the_mean_of_a_moving_average_is_one_processs(stage, precision):
    zero, plain = both(Centred, stage=stage, sync_buffers="mean", precision=precision)
    zero.train(range(4))
    train_on_whole_batches(plain, range(4))
    assert_same(zero, plain)
    assert torch.equal(zero.model.mask, plain.model.mask)
    assert len(zero.model.cache) == 1 + distopt.rank()


@case(mode=["rank0", "none"])
def test_buffers_of_rank_0_or_of_each_rank(mode):
    zero, _ = both(Centred, stage=2, sync_buffers=mode)
    for step in range(3):
        zero.loss(step).backward()
        before = by_rank(zero.model.centre)
        zero.finish_step()
        assert not torch.equal(*before)
        assert_close(zero.model.centre, before[distopt.rank() if mode == "none" else 0])


@on_three(stage=[1, 3])
def test_running_statistics_are_the_mean_over_ranks(stage):
    def build():
        return nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval()).to(distopt.device())

    model, alone = build(), build()
    model[1].running_var.fill_(0.1)
    with pytest.warns(UserWarning, match="batch norm"):
        optimizer = ZeroOptimizer(model, optim.SGD(model.parameters(), lr=0), stage=stage)
    torch.manual_seed(distopt.rank())
    for _ in range(4):
        x = torch.randn(5, 3, device=distopt.device())
        alone(x)
        model(x).square().mean().backward()
        optimizer.step()
    for name, buffer in alone[0].named_buffers():
        mean = torch.stack([each.cpu() for each in by_rank(buffer)]).double().mean(0)
        assert_close(model[0].get_buffer(name), mean.to(buffer.dtype))
    assert model[1].running_var.eq(0.1).all()


@case()
def test_buffers_that_cannot_be_evened_out_raise():
    with pytest.raises(ValueError, match="sync_buffers is True"):
        both(Centred, sync_buffers=True)
    zero, _ = both(Centred, sync_buffers="mean")
    zero.model.mask = torch.zeros(1 + distopt.rank())
    assert steps_until_it_raises(zero, "mask.*one shape") == 1
    zero, _ = both(Centred, sync_buffers="mean")
    zero.model.register_buffer("count", torch.tensor(distopt.rank()))
    assert steps_until_it_raises(zero, "count.*rank0") <= 3


@case()
def test_a_dummy_batch_stays_out_of_the_running_statistics():
    model, alone = (nn.BatchNorm1d(3).to(distopt.device()) for _ in range(2))
    with pytest.warns(UserWarning, match="batch norm"):
        optimizer = ZeroOptimizer(model, sgd(model))
    x = torch.randn(5, 3, device=distopt.device())
    alone(x)
    optimizer.backward(model(x + 9 * distopt.rank()).mean(), weight=1 - distopt.rank())
    optimizer.step()
    assert_close(model.running_mean, alone.running_mean)
    model(x + distopt.rank())
    alone(x + 0.5)
    assert_close(optimizer.unwrap().running_mean, alone.running_mean)


@case()
def test_buffers_across_a_new_wrapper_and_a_new_layer():
    zero, _ = both(Centred, sync_buffers="none")
    zero.train()
    mine, zero.model.cache = zero.model.centre.clone(), None
    zero.optimizer = ZeroOptimizer(zero.model, zero.optimizer, stage=3, sync_buffers="none")
    assert torch.equal(zero.model.centre, mine)

    zero, _ = both()
    torch.manual_seed(distopt.rank())
    zero.model.extra = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3, device=mine.device))
    zero.model.extra.register_buffer("column", torch.ones(1, 3, device=mine.device)[:, 0])
    zero.optimizer.add_param_group({"params": zero.model.extra.parameters()})
    zero.train()
    assert_close(*by_rank(zero.model.state_dict()), rtol=0, atol=0)


# Other optimizers


@case(stage=STAGES, how=["dropped", "alive", "new head", "container dropped"])
def test_no_other_optimizer_steps_a_wrapped_model(stage, how):
    zero, plain = both(stage=stage)
    if how == "container dropped":
        zero.optimizer.unwrap()
        zero.optimizer = ZeroOptimizer(nn.ModuleList([zero.model]), zero.inner, stage=stage)
    for side in (zero, plain):
        side.train()
        if how == "new head":
            torch.manual_seed(0)
            side.model.head = nn.Linear(7, 11).to(distopt.device(), torch.float64)
    if "dropped" in how:
        zero.optimizer = zero.inner = None
        gc.collect()
    second = sgd(zero.model.head)
    with pytest.raises(RuntimeError, match=r"SGD is about to step .*Wrap the\s+model again"):
        second.step()

    plain.optimizer = sgd(plain.model.head)
    zero.optimizer = ZeroOptimizer(zero.model, second, stage=stage)
    for side in (zero, plain):
        side.train()
    assert_same(zero, plain)
    zero.optimizer.unwrap()
    for side in (zero, plain):
        last = sgd(side.model)
        side.model.zero_grad()
        Side(side.model, last, last, plain.ranks).train()
    assert_close(zero.model.state_dict(), plain.model.state_dict())


class Pair(optim.SGD):
    def __init__(self, model):
        super().__init__(model.blocks.parameters(), lr=0.1)
        # As an attribute, it would be refused when this one is wrapped.
        self.step_second = sgd(model.head).step

    def step(self):
        super().step()
        self.step_second()


@case(stage=[0, 2])
def test_an_optimizer_inside_a_wrapped_one_may_not_step_the_model(stage):
    zero, _ = both(optimizer=Pair, stage=stage)
    assert steps_until_it_raises(zero, "SGD is about to step .* another one holds") == 1


@case()
def test_being_or_holding_a_wrapper_is_no_excuse():
    zero, _ = both()
    zero.model.extra = nn.Linear(2, 2)
    holder = sgd(zero.model.extra)
    holder.wrapper = zero.optimizer
    for second in (
        holder,
        distopt.ZeroRedundancyOptimizer(zero.model.extra.parameters(), optim.SGD),
    ):
        with pytest.raises(RuntimeError, match="is about to step extra.weight"):
            second.step()


@case()
def test_an_optimizer_may_hold_a_frozen_wrapped_model():
    frozen, prompt = nn.Linear(2, 1).to(distopt.device()), torch.ones(2, device=distopt.device())
    ZeroOptimizer(frozen, None, stage=3)
    optimizer = optim.SGD([prompt.requires_grad_(), *frozen.parameters()], lr=1)
    frozen(prompt).backward()
    optimizer.step()
    assert_close(prompt.cpu(), 1 - frozen.state_dict()["weight"][0])


@case(stage=[0, 2])
def test_the_error_under_ddp_names_it(stage):
    zero, _ = both(lambda: nn.Embedding(11, 1), stage=stage)
    ddp = nn.parallel.DistributedDataParallel(zero.model)
    with pytest.raises(RuntimeError, match="DistributedDataParallel, take it out"):
        ddp(torch.tensor(0, device=distopt.device())).backward()


@case()
def test_the_error_on_a_dtensor_names_it():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    model = nn.Linear(4, 4).to(distopt.device())
    mesh = init_device_mesh(distopt.device().type, (2,))
    model.weight = nn.Parameter(distribute_tensor(model.weight, mesh, [Shard(0)]))
    with pytest.raises(TypeError, match="weight is a DTensor"):
        ZeroOptimizer(model, sgd(model))


TEXT = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
BART = {"vocab_size": 20, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERTS |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GROWING_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
TRANSFORMERS = {
    "BartForConditionalGeneration": BART | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    "BertForMaskedLM": TEXT,
    "DeepseekV3ForCausalLM": TEXT | EXPERTS | {"kv_lora_rank": 4, "q_lora_rank": 4},
    "Gemma3ForCausalLM": TEXT | {"head_dim": 8},
    "LlamaForCausalLM": TEXT | {"max_position_embeddings": 4, "rope_parameters": GROWING_ROPE},
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
    "SwinModel": {"embed_dim": 4, "depths": [1], "num_heads": [1], "window_size": 2},
}


@pytest.mark.slow
@Cases(2)(name=TRANSFORMERS)
def test_popular_models_raise_no_false_alarm(name):
    import transformers

    kind, device = getattr(transformers, name), distopt.device()
    model = kind(kind.config_class(**TRANSFORMERS[name])).to(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model has batch norm")
        optimizer = ZeroOptimizer(model, sgd(model), stage=len(name) % 4)
    torch.manual_seed(distopt.rank())
    for step in range(2 + drift.MAX_LAG):
        tokens = torch.randint(1, 20, (2, 4 + step + distopt.rank()), device=device)
        inputs = torch.randn(2, 3, 16, 16, device=device) if name.endswith("Model") else tokens
        model(inputs)[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(*by_rank(optimizer.unwrap().state_dict()), rtol=0, atol=0)
