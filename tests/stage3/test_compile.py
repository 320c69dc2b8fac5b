"""``torch.compile``: with Inductor once, and else with a backend that is quick."""

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

import distopt
from tests.ranks import Cases
from tests.stage3.support import LiveBytes, Stack, rows, whole
from tests.zero.support import STAGES, Net, assert_close, assert_same, batch, both, sgd

pytestmark = pytest.mark.slow
case = Cases(2)


class Backend:
    """Counts its graphs, and the runs of those that hold a linear layer."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = aot_eager(graph, inputs)

        def run(*arguments):
            self.runs += "linear" in graph.code
            return compiled(*arguments)

        return run


def the_model(model, **options):
    return torch.compile(model, **options)


def the_model_in_place(model, **options):
    model.compile(**options)
    return model


def blocks(model, **options):
    for number, block in enumerate(model.blocks):
        model.blocks[number] = torch.compile(block, **options)
    return model


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def forwards_of_blocks(model, **options):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, fullgraph=True, **options)
    return model


WAYS = {
    way.__name__: way
    for way in (the_model, the_model_in_place, blocks, blocks_in_place, forwards_of_blocks)
}


def check(way, stage, before_wrapping):
    backend = Backend()
    zero, plain = both(stage=0)
    model = zero.optimizer.unwrap()
    zero.model = WAYS[way](model, backend=backend) if before_wrapping else model
    zero.optimizer = distopt.ZeroOptimizer(zero.model, sgd(zero.model), stage=stage)
    zero.model = zero.model if before_wrapping else WAYS[way](model, backend=backend)

    zero.train(range(2))
    graphs, backend.runs = backend.graphs, 0
    zero.train([2])
    assert backend.graphs == graphs, "a step compiled again"
    # Every block has run compiled: by itself, or in the one graph of the model.
    assert backend.runs == 1 if "model" in way and stage < 3 else backend.runs >= 3
    assert stage < 3 or whole(model) == set()
    plain.train(range(3))
    with zero.optimizer.gathered():
        if distopt.rank() == 0:
            assert_close(zero.model(batch(5, 0)), plain.model(batch(5, 0)))
    assert_close(list(zero.model.state_dict().values()), list(plain.model.state_dict().values()))


test_below_stage_3 = case(way=["the_model", "blocks"], stage=STAGES[:3], before_wrapping=[False])(
    check
)
test_at_stage_3 = case(way=WAYS, stage=[3], before_wrapping=[False, True])(check)


@case(way=["the_model", "blocks_in_place"], stage=[2, 3])
def test_one_graph_works_or_the_error_says_what_does(way, stage):
    zero, plain = both(stage=stage)
    zero.model = WAYS[way](zero.model, backend=Backend(), fullgraph=True)
    if (way, stage) == ("the_model", 3):
        with pytest.raises(RuntimeError, match=r"block\.compile\(fullgraph=True\)"):
            zero.train()
    else:
        zero.train()
        plain.train()
        zero.model = getattr(zero.model, "_orig_mod", zero.model)
        assert_same(zero, plain)


@case(stage=[2, 3])
def test_inductor_compiles_the_blocks_once_and_without_a_break(stage):
    def build():
        model = Net()
        model.requires_grad_(True)  # or one block would need a graph of its own
        return model

    zero, plain = both(build, stage=stage)
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    blocks_in_place(zero.model, backend="inductor")
    with torch._dynamo.config.patch(error_on_recompile=True):
        zero.train()
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    plain.train()
    assert_same(zero, plain)


@case(way=["the_model", "blocks_in_place"], reentrant=[False, True])
def test_with_activation_checkpointing(way, reentrant):
    zero, plain = both(stage=3)
    model = zero.model
    zero.model = WAYS[way](model, backend=Backend())
    zero.train(call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    plain.train()
    assert whole(model) == set()
    assert_close(model.state_dict(), plain.model.state_dict())


@case(way=["the_model", "blocks_in_place"])
def test_saved_tensor_hooks_inside_a_unit(way):
    class Offloads(torch.nn.Sequential):
        def forward(self, x):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
                return self[0](x)

    def build():
        model = Net()
        model.blocks = torch.nn.ModuleList(map(Offloads, model.blocks))
        return model

    zero, plain = both(build, stage=3)
    model = zero.model
    zero.model = WAYS[way](model, backend=Backend())
    zero.train()
    plain.train()
    assert_close(model.state_dict(), plain.model.state_dict())


@case()
def test_a_compiled_block_keeps_no_weights_for_backward():
    model, backend = Stack(lambda *sizes: torch.nn.Sequential(torch.nn.Linear(*sizes))), Backend()
    distopt.ZeroOptimizer(model.to(distopt.device()), sgd(model), stage=3)
    live = LiveBytes()
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward, backend=backend)
        # Under a dispatch mode nothing is compiled, so the storages are reported by hand.
        layer.register_forward_pre_hook(lambda layer, _: live.follow(layer[0].weight))
    loss = model(rows(0, 0, Stack.WIDTH, dtype=torch.float32).requires_grad_())
    assert loss.requires_grad and backend.runs == Stack.DEPTH
    assert 1 <= live.peak / Stack.LAYER_BYTES <= 2
