"""Several wrappers in one process: side by side, one after another, and dropped."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import distopt
from tests import transports
from tests.ranks import Cases
from tests.zero.support import (
    STAGES,
    WIDTH,
    Block,
    Net,
    adamw,
    assert_close,
    assert_same,
    batch,
    both,
    sgd,
)

pytestmark = pytest.mark.slow
case = Cases(2)


@case(first=STAGES, second=[1, 2, 3])
def test_one_loss_through_two_wrapped_models(first, second):
    def build():
        return nn.Sequential(Block(), Block())

    def loop(maker, critic):
        for step in range(3):

            def score(rank, step=step):
                return critic.model(maker.model(batch(step, rank, WIDTH).double() / 10)).mean()

            maker.mean(score).backward()
            # The critic's gradient from the first backward is left in on one step.
            maker.finish_step()
            if step != 1:
                critic.optimizer.zero_grad()
            (-maker.mean(score)).backward()
            critic.finish_step()
            assert all(param.grad is not None for param in maker.model.parameters())
            maker.optimizer.zero_grad()

    with transports.using("strict"):
        maker, plain_maker = both(build, stage=first, units=[Block])
        critic, plain_critic = both(build, stage=second, units=[Block])
        loop(maker, critic)
    loop(plain_maker, plain_critic)
    assert_same(maker, plain_maker)
    assert_same(critic, plain_critic)


@case.pairs(first=STAGES, second=STAGES, reuse=["nothing", "the inner", "the wrapper"])
def test_a_new_wrapper_takes_over(first, second, reuse):
    zero, plain = both(Net, adamw, stage=first)
    zero.train(range(2))
    plain.train(range(2))
    old = zero.optimizer
    if reuse == "nothing":
        given, plain.optimizer = sgd(zero.model), sgd(plain.model)
    else:
        given = zero.inner if reuse == "the inner" else old
    zero.optimizer = distopt.ZeroOptimizer(zero.model, given, stage=second)
    sent = old.traffic()
    zero.train(range(2, 4))
    plain.train(range(2, 4))
    assert_same(zero, plain)
    assert old.traffic() == sent
    for use in (old.step, old.zero_grad, old.state_dict, old.memory):
        with pytest.raises(RuntimeError, match="has taken over"):
            use()


@case(stage=STAGES)
def test_taking_over_keeps_the_masters_extra_bits(stage):
    zero, _ = both(precision=torch.float32, stage=stage, dtype=torch.bfloat16)
    zero.train()
    masters = zero.optimizer.state_dict()["masters"]
    again = distopt.ZeroOptimizer(zero.model, zero.optimizer, stage=3 - stage, dtype=torch.bfloat16)
    assert_close(again.state_dict()["masters"], masters, atol=0, rtol=0)


@case(stage=STAGES)
def test_a_wrapper_that_only_one_rank_has_dropped(stage):
    zero, plain = both(stage=stage)
    zero.train([0])
    plain.train([0])
    if distopt.rank() == 1:
        zero.optimizer = None
    zero.optimizer = distopt.ZeroOptimizer(zero.model, zero.inner, stage=stage)
    zero.train([1])
    plain.train([1])
    assert_same(zero, plain)


def live_bytes():
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    # gloo's thread may still hold the bytes of the ranks' last record.
    tensors = [tensor for tensor in tensors if tensor.dtype != torch.uint8]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@case(stage=STAGES)
def test_wrapping_in_a_loop_leaks_nothing(stage):
    model = Net().to(distopt.device())
    sizes = []
    for _ in range(3):
        optimizer = distopt.ZeroOptimizer(model, adamw(model), stage=stage)
        model(batch(0, 0)).backward()
        optimizer.step()
        del optimizer
        gc.collect()
        sizes.append(live_bytes())
    assert sizes[0] == sizes[1] == sizes[2]

    reference = weakref.ref(model.head.bias)
    del model
    gc.collect()
    assert reference() is None


@case(stage=[0, 1, 2])
def test_a_dropped_wrapper_leaves_a_plain_model_at_once(stage):
    zero, plain = both(stage=stage)
    zero.loss(0).backward()
    zero.optimizer = None
    # With a hook left over, this would wait for rank 1.
    if distopt.rank() == 0:
        with pytest.raises(RuntimeError, match="gone.*zero_grad"):
            zero.model(batch(0, 0)).backward()
        for side in (zero, plain):
            side.model.zero_grad()
            side.model(batch(0, 0)).backward()
        assert_close(zero.model.head.weight.grad, plain.model.head.weight.grad)


@case(stage=[0, 3])
def test_the_inner_optimizer_refuses_to_act_alone(stage):
    zero, _ = both(stage=stage)
    inner = zero.inner
    uses = [inner.step, inner.state_dict, lambda: inner.load_state_dict({})]
    for use in (*uses, lambda: copy.deepcopy(inner), lambda: pickle.dumps(inner)):
        with pytest.raises(RuntimeError, match="on the wrapper"):
            use()
    with pytest.raises(TypeError, match="Save its state_dict"):
        pickle.dumps(zero.optimizer)
