"""Training goes on after a forward or a backward has raised."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distopt
from tests import transports
from tests.stage3.support import case, whole
from tests.zero.support import assert_same, both

pytestmark = pytest.mark.slow


def failing(module, kind):
    def fail(*_):
        hook.remove()
        raise kind

    hook = module.register_forward_pre_hook(fail)


@case(
    kind=["OutOfMemoryError", "KeyboardInterrupt"],
    ranks=[(0, 1), (1,)],
    checkpointed=[False, True],
)
def test_training_goes_on_after_a_forward_has_raised(kind, ranks, checkpointed):
    # Torch runs no hook at all after an interrupt.
    kind = getattr(torch, kind, KeyboardInterrupt)

    def call(block, x):
        return checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)

    with transports.using("strict"):
        zero, plain = both(stage=3)
        zero.train([0], call=call)
        if distopt.rank() in ranks:
            failing(zero.model.blocks[1].down, kind)
            with pytest.raises(kind):
                zero.loss(9, call=call)
        loss = zero.loss(1, call=call)
        assert whole(zero.model) == set()
        loss.backward()
        zero.finish_step()
        zero.train([2], call=call)
    plain.train(range(3))
    assert_same(zero, plain)
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


@case()
def test_a_smaller_batch_is_tried_inside_the_handler():
    zero, plain = both(stage=3)
    failing(zero.model.blocks[1].down, torch.OutOfMemoryError)
    try:
        zero.loss(9)
    except torch.OutOfMemoryError:
        assert whole(zero.model) == set()
        zero.train()
    plain.train()
    assert_same(zero, plain)


@case()
def test_training_goes_on_after_an_interrupt_while_backward_reruns_a_unit():
    zero, plain = both(stage=3)
    loss = zero.loss(9, call=lambda block, x: checkpoint(block, x, use_reentrant=False))
    failing(zero.model.blocks[1].down, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    zero.optimizer.zero_grad()
    zero.train()
    plain.train()
    assert_same(zero, plain)


@case()
def test_training_goes_on_after_a_backward_has_raised():
    def fail(_):
        raise torch.OutOfMemoryError

    def call(block, x):
        if block is zero.model.blocks[1]:
            x.register_hook(fail)
        return block(x)

    with transports.using("strict"):
        zero, plain = both(stage=3)
        zero.train([0])
        with pytest.raises(torch.OutOfMemoryError):
            zero.loss(9, call=call).backward()
        zero.optimizer.zero_grad()
        zero.train([1, 2])
    plain.train(range(3))
    assert_same(zero, plain)
