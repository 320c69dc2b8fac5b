"""``p.grad`` stands for the mean gradient: it gives the right number, or raises."""

import math

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import Cases
from tests.zero.support import STAGES, Net, assert_close, assert_same, both, compare

case = Cases(3)


@case.pairs(stage=STAGES, order=[1, 2, math.inf], by=["ours", "torch", "torch's foreach"])
def test_clipping_by_norm(stage, order, by):
    def loop(side):
        norms = []
        for step in range(2):
            side.loss(step).backward()
            if by == "ours" and side.is_zero:
                norms.append(side.optimizer.clip_grad_norm_(0.1, order))
            else:
                foreach = by == "torch's foreach"
                params = side.model.parameters()
                norms.append(nn.utils.clip_grad_norm_(params, 0.1, order, foreach=foreach))
            assert norms[-1] > 0.1
            side.finish_step()
        return norms

    compare(loop, stage=stage)


@case(stage=STAGES, offload=[False, True])
def test_what_loops_do_with_gradients(stage, offload):
    def loop(side):
        seen = []
        for step in range(2):
            side.loss(step).backward()
            params = [param for param in side.model.parameters() if param.grad is not None]
            seen += [param.grad.norm() for param in params]
            seen.append(nn.utils.clip_grad_norm_(side.model.blocks[0].parameters(), 0.01))
            nn.utils.clip_grad_value_(params, 0.2, foreach=bool(step))
            for param in params:
                param.grad /= 3
                param.grad.data.mul_(2)
            seen += [param.grad.data.norm(1) for param in params]
            seen += [param.grad.detach().norm(math.inf) for param in params]
            seen.append(nn.utils.get_total_norm([param.grad for param in params]))
            side.finish_step()
        return seen

    compare(loop, stage=stage, offload=offload)


@case(stage=[0, 1])
def test_clipping_after_a_backward_under_no_sync(stage):
    zero, plain = both(stage=stage)
    with zero.optimizer.no_sync():
        zero.loss(0).backward()
    plain.loss(0).backward()
    assert_close(*(nn.utils.clip_grad_norm_(s.model.parameters(), 0.1) for s in (zero, plain)))
    zero.finish_step()
    plain.finish_step()
    assert_same(zero, plain)


USES = {
    "sum": lambda grad: grad.sum(),
    "product": lambda grad: grad * 2,
    "clone": lambda grad: grad.clone(),
    "element": lambda grad: grad[0],
    "list": lambda grad: torch.tensor(grad.tolist(), dtype=grad.dtype),
    "numpy": lambda grad: torch.from_numpy(grad.cpu().numpy()),
    "finite": lambda grad: torch.isfinite(grad),
    "rows": lambda grad: grad.norm(dim=0),
    "noise": lambda grad: grad.add_(torch.ones_like(grad)).clone(),
    "data": lambda grad: grad.data.abs(),
}


@case(stage=STAGES)
def test_any_other_use_is_right_at_stage_0_and_raises_above(stage):
    zero, plain = both(stage=stage)
    zero.loss(0).backward()
    plain.loss(0).backward()
    for use in USES.values():
        if stage == 0:
            assert_close(use(zero.model.head.weight.grad), use(plain.model.head.weight.grad))
        else:
            with pytest.raises(RuntimeError, match="embedding.weight.*stage=0"):
                use(zero.model.head.weight.grad)
    zero.finish_step()
    plain.finish_step()
    assert_same(zero, plain)


@case(stage=STAGES)
def test_the_norms_cover_the_optimizers_parameters(stage):
    def part(model):
        return torch.optim.SGD(model.blocks.parameters(), lr=0.1)

    zero, plain = both(Net, part, stage=stage, max_grad_norm=0.01)
    params = list(plain.model.blocks.parameters())
    for step in range(2):
        zero.loss(step).backward()
        plain.loss(step).backward()
        norm = nn.utils.clip_grad_norm_(params, 0.01)
        assert_close(zero.optimizer.grad_norm(), norm)
        zero.finish_step()
        plain.finish_step()
        if distopt.rank() == 0:
            assert_close(zero.optimizer.grad_norm(), norm)
        assert_close(zero.optimizer.weight_norm(), nn.utils.get_total_norm(params))
    assert_same(zero, plain)


@case(stage=STAGES)
def test_a_step_without_gradients_changes_nothing(stage):
    zero, plain = both(stage=stage, max_grad_norm=1.0)
    assert zero.optimizer.grad_norm() == 0
    zero.finish_step()
    assert_same(zero, plain)
