"""Any parameter fits in a bucket, and comes out as it went in."""

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import Cases
from tests.zero.support import STAGES, assert_close, assert_same, both, compare

case = Cases(3)
KINDS = ["AdamW", "NAdam", "Adafactor"]


class Bag(nn.Module):
    def __init__(self, *tensors):
        super().__init__()
        self.params = nn.ParameterList(tensors)

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        targets = [torch.randn(p.shape, generator=generator).to(p.device) for p in self.params]
        return sum((p - t).abs().square().sum() for p, t in zip(self.params, targets, strict=True))


def train(side):
    norms = []
    for step in range(2):
        side.mean(lambda rank, step=step: side.model(10 * step + rank)).backward()
        norms.append(nn.utils.clip_grad_norm_(side.model.parameters(), 0.5))
        side.finish_step()
        side.optimizer.load_state_dict(side.optimizer.state_dict())
    return norms


@case.pairs(stage=STAGES, kind=KINDS, offload=[False, True])
def test_scalars_empty_tensors_and_empty_groups(stage, kind, offload):
    # torch's Adafactor can't step an empty tensor.
    shapes = [(), (2,)] if kind == "Adafactor" else [(), (0, 8), (2,)]

    def optimizer(model):
        return getattr(torch.optim, kind)([{"params": []}, {"params": model.parameters()}])

    zero, _ = compare(
        train, lambda: Bag(*map(torch.randn, shapes)), optimizer, stage=stage, offload=offload
    )
    assert [param.shape for param in zero.model.parameters()] == shapes


@case(stage=STAGES, kind=KINDS)
def test_transposed_and_channels_last_weights(stage, kind):
    def build():
        conv = torch.randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last)
        return Bag(torch.randn(5, 9).T, conv, torch.randn(3, 1, 4).permute(2, 1, 0))

    compare(train, build, lambda m: getattr(torch.optim, kind)(m.parameters()), stage=stage)


@case(stage=STAGES)
def test_complex_and_mixed_dtypes(stage):
    def mixed(model):
        model.params[0].data = model.params[0].data.float()
        model.params[1].data = model.params[1].data * (1 + 2j)
        return torch.optim.AdamW(model.parameters())

    zero, plain = both(lambda: Bag(*torch.randn(3, 6).unbind()), mixed, stage=stage)
    for side in (zero, plain):
        for step in range(2):
            side.mean(lambda rank, side=side, step=step: side.model(step + rank)).backward()
            side.finish_step()
    assert_same(zero, plain)


@case(stage=STAGES)
def test_weights_are_aligned_and_keep_their_strides(stage):
    conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    model = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 7), conv).to(distopt.device())
    before = [(param.stride(), param.detach().bfloat16()) for param in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters())
    optimizer = distopt.ZeroOptimizer(model, optimizer, stage=stage, dtype=torch.bfloat16)
    with optimizer.gathered():
        for param, (strides, values) in zip(model.parameters(), before, strict=True):
            assert param.data_ptr() % 16 == 0
            assert param.stride() == strides
            assert_close(param.detach(), values, atol=0, rtol=0)


@case(stage=[0, 1, 2])
def test_saving_one_layer_writes_only_that_layer(stage):
    zero, _ = both(stage=stage, bucket_mb=1)
    for tensor in zero.model.blocks[0].state_dict().values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@case(stage=[0, 1, 2])
def test_casting_the_model_after_wrapping_raises(stage):
    zero, _ = both(stage=stage)
    zero.model.float()
    with pytest.raises(RuntimeError, match="Move, cast and resize the model before wrapping"):
        zero.train()
