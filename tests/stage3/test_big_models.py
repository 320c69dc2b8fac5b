"""``device=`` and ``init=``: models that are never whole on the device."""

import contextlib
import copy
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import distopt
from tests.stage3.support import LiveBytes, Stack, assert_equal, case, whole
from tests.zero.support import SMALL_BUCKETS, STAGES, Net, Side, assert_same, sgd

pytestmark = pytest.mark.slow


class Full(Net):
    """With buffers of several kinds, a layer that keeps weak references, and unusual strides."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(2, 3)
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.blocks[2].register_buffer("mask", torch.ones(3, dtype=torch.bool))
        self.register_buffer("table", torch.rand(4), persistent=False)
        self.register_buffer("count", torch.tensor(5))


def init(module):
    if isinstance(module, Full):
        module.table.uniform_()
        module.count = torch.full_like(module.count, 5)
    elif hasattr(module, "mask"):
        module.mask.fill_(True)
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()


def on_meta(build=Full):
    with torch.device("meta"):
        return build().double()


def filled_plainly():
    model = on_meta().to_empty(device=distopt.device())
    model.head.weight = model.embedding.weight
    torch.manual_seed(3)
    return model.apply(init)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.5)


def check_training(model, plain_model, optimizer=sgd, **options):
    inner, plain_optimizer = optimizer(model), optimizer(plain_model)
    wrapper = distopt.ZeroOptimizer(model, inner, bucket_mb=SMALL_BUCKETS, **options)
    zero = Side(model, wrapper, inner, [distopt.rank()])
    plain = Side(plain_model, plain_optimizer, plain_optimizer, [0, 1])
    assert_equal(model.state_dict(), plain_model.state_dict())
    assert_equal(dict(model.named_buffers()), dict(plain_model.named_buffers()))
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {distopt.device()}
    assert model.head.weight is model.embedding.weight
    zero.train()
    plain.train()
    return zero, plain


@case(stage=STAGES, given_a_device=[False, True])
def test_a_meta_model_gets_the_weights_of_one_process(stage, given_a_device):
    plain, model = filled_plainly(), on_meta()
    torch.manual_seed(3 + distopt.rank())
    device = distopt.device() if given_a_device else None
    zero, plain = check_training(model, plain, stage=stage, init=init, device=device)
    assert_same(zero, plain)
    assert zero.optimizer.unwrap().convolution.weight.stride() == (8, 1, 4, 2)


@case(stage=STAGES, real_on_rank_0=[False, True])
def test_adagrads_initial_accumulator_survives(stage, real_on_rank_0):
    plain = filled_plainly()
    model = copy.deepcopy(plain) if real_on_rank_0 and distopt.rank() == 0 else on_meta()
    torch.manual_seed(3)
    given = None if real_on_rank_0 else init
    zero, plain = check_training(model, plain, adagrad, stage=stage, init=given)
    torch.testing.assert_close(
        zero.model.state_dict(), plain.model.state_dict(), check_device=False
    )


@case(stage=STAGES)
def test_only_rank_0_needs_values(stage):
    plain = filled_plainly()
    model = copy.deepcopy(plain).cpu() if distopt.rank() == 0 else on_meta()
    assert_same(*check_training(model, plain, stage=stage, device=distopt.device()))
    assert model.blocks[2].mask.view(torch.uint8).tolist() == [1, 1, 1]


@case(stage=STAGES)
def test_a_memory_mapped_model(stage):
    plain, model = filled_plainly(), on_meta()

    def the_rest(module):
        # All that a state dict leaves out. The other modules have their values, and aren't called.
        module.table.copy_(plain.table)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights.pt")
        torch.save(copy.deepcopy(plain).cpu().state_dict(), file)
        saved = file.read_bytes()
        model.load_state_dict(torch.load(file, mmap=True), assign=True)
        model.head.weight = model.embedding.weight
        options = {"stage": stage, "device": distopt.device(), "init": the_rest}
        assert_same(*check_training(model, plain, **options))
        assert file.read_bytes() == saved


@case(stage=[2, 3])
def test_masters_get_all_the_bits_that_init_wrote(stage):
    with torch.device("meta"):
        model = Stack()
    torch.manual_seed(3)
    optimizer = distopt.ZeroOptimizer(
        model, sgd(model), stage=stage, init=init, dtype=torch.bfloat16
    )
    assert model.layers[0].weight.dtype == torch.bfloat16
    torch.manual_seed(3)
    with torch.device(distopt.device()):
        assert_equal(optimizer.unwrap().state_dict(), Stack().state_dict())


def again_from_the_root(module):
    init(module)
    for param in module.parameters() if isinstance(module, Stack) else ():
        param.data.mul_(2)


@case(source=["meta", "meta and the root", "the CPU", "rank 0"])
def test_the_whole_model_is_never_allocated(source):
    is_real = source == "the CPU" or (source == "rank 0" and distopt.rank() == 0)
    with torch.device("cpu" if is_real else "meta"):
        model = Stack()
    with LiveBytes() as live:
        distopt.ZeroOptimizer(
            model,
            None,
            stage=3,
            device=distopt.device(),
            init={"meta": init, "meta and the root": again_from_the_root}.get(source),
        )
    # Beside the shards: a unit as init filled it, its bucket, and the buckets that gloo's two
    # threads may not have let go of yet.
    shards = Stack.DEPTH / 2
    assert shards < live.peak / Stack.LAYER_BYTES < shards + 4.1 < Stack.DEPTH


class Deep(nn.Module):
    """With a layer that ``apply`` meets twice, and modules that have no tensors."""

    def __init__(self):
        super().__init__()
        self.first, shared = nn.Linear(8, 8), nn.Linear(8, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8))
            for _ in range(3)
        )
        self.blocks[0].append(shared)
        self.blocks[2].append(shared)
        self.transformer = nn.Transformer(8, 2, 2, 2, 8, batch_first=True)


def reset(module):
    for name in ("reset_parameters", "_reset_parameters"):
        getattr(module, name, lambda: None)()


def scaling(module):
    reset(module)
    if isinstance(module, Deep):
        for name, param in module.named_parameters():
            if name.endswith("2.weight"):
                param.data.mul_(0.3)
                param[0] = torch.randn(())


def across_units(module):
    reset(module)
    if isinstance(module, nn.ModuleList) and len(module) == 3:
        views = [block[0].weight.data.T for block in module]
        module[0][2].weight.copy_(module[1][0].weight + module[2][2].weight)
        module[1][0].bias.data = module[0][0].bias.flip(0)
        for view in views:
            view[1].normal_()


def only_the_root(module):
    if isinstance(module, Deep):
        for child in module.children():
            child.apply(reset)


def keeping_views(module):
    reset(module)
    if isinstance(module, nn.Linear):
        module.view = module.weight.data
    for layer in module.modules() if isinstance(module, Deep) else ():
        if isinstance(layer, nn.Linear):
            layer.view.add_(1)


INITS = {f.__name__: f for f in (scaling, across_units, only_the_root, keeping_views)}
OPTIONS = {
    "stage 1": {"stage": 1},
    "stage 3": {"stage": 3, "bucket_mb": SMALL_BUCKETS},
    "offloaded masters": {"stage": 3, "dtype": torch.bfloat16, "offload": True},
}


def deep_on_meta():
    with torch.device("meta"):
        return Deep()


def applied(function):
    model = Deep().to(distopt.device())
    torch.manual_seed(3)
    with torch.no_grad():
        return model.apply(function)


def filled(model, function, **options):
    torch.manual_seed(3)
    optimizer = distopt.ZeroOptimizer(model, sgd(model), init=function, **options)
    assert options["stage"] < 3 or whole(model) == set()
    return optimizer.unwrap()


@contextlib.contextmanager
def any_batch_norm():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Bb]atch ?[Nn]orm")
        yield


@case(function=INITS, options=OPTIONS)
def test_init_gives_what_apply_gives(function, options):
    expected, after = applied(INITS[function]).state_dict(), torch.rand(1)
    with any_batch_norm():
        assert_equal(
            filled(deep_on_meta(), INITS[function], **OPTIONS[options]).state_dict(), expected
        )
    assert torch.rand(1) == after


@case(without_init=["rank 1", "a real rank 0"])
def test_ranks_need_not_run_init_alike(without_init):
    plain, model, function = applied(scaling), deep_on_meta(), scaling
    if (without_init, distopt.rank()) == ("rank 1", 1):
        function = None
    elif (without_init, distopt.rank()) == ("a real rank 0", 0):
        model = copy.deepcopy(plain)
    with any_batch_norm():
        assert_equal(filled(model, function, stage=3).state_dict(), plain.state_dict())


@case(stage=[1, 3])
def test_a_container_leaves_real_modules_as_they_are(stage):
    def function(module):
        only_the_root(module)
        if isinstance(module, Deep):
            module.blocks[0][3].running_var = torch.zeros(8)

    model, real = deep_on_meta(), Deep().blocks.to(distopt.device())
    real[0][3].running_mean.fill_(2)
    model.blocks[0], model.blocks[1][2] = real[0], real[1][2]
    expected = applied(function).state_dict()
    expected |= {k: t.clone() for k, t in model.state_dict().items() if not t.is_meta}
    with any_batch_norm():
        assert_equal(filled(model, function, stage=stage).state_dict(), expected)


def by_weight(module):
    nn.init.normal_(module.weight)
    nn.init.normal_(module.bias)


def by_type(module):
    {nn.Linear: by_weight}[type(module)](module)


@case(function=["reset_parameters", "by_weight", "by_type"])
def test_an_init_may_expect_only_layers(function):
    function = {"by_weight": by_weight, "by_type": by_type}.get(
        function, lambda m: m.reset_parameters()
    )
    plain, model = Stack().to(distopt.device(), torch.float64), on_meta(Stack)
    torch.manual_seed(3)
    for layer in plain.layers:
        function(layer)
    warns = pytest.warns(UserWarning, match="KeyError for modules without tensors")
    with warns if function is by_type else contextlib.nullcontext():
        assert_equal(filled(model, function, stage=3).state_dict(), plain.state_dict())


def skipping(name):
    def partly(module):
        if isinstance(getattr(module, name, None), torch.Tensor):
            for other, tensor in (*module._parameters.items(), *module._buffers.items()):
                if other != name:
                    tensor.zero_()
        else:
            init(module)

    return partly


def replacing(module):
    module.weight = nn.Parameter(torch.zeros_like(module.weight))


def failing_on_rank_1(module):
    init(module)
    if distopt.rank() == 1 and hasattr(module, "mask"):
        raise OSError("no such file")


def in_a_container(rule):
    def function(module):
        init(module)
        if isinstance(module, nn.ModuleList) and distopt.rank() == 0:
            rule(module)

    return function


WRONG = {
    "a typo": (in_a_container(lambda blocks: blocks.frist), "no attribute 'frist'"),
    "halfway": (
        in_a_container(lambda blocks: (blocks[0].up.bias.zero_(), blocks.weight)),
        "no attribute 'weight'",
    ),
    "replacing below": (
        in_a_container(lambda blocks: replacing(blocks[0].up)),
        "init replaced a parameter of blocks.0.up",
    ),
    "resizing": (
        in_a_container(lambda blocks: [setattr(b.up.bias, "data", b.up.bias[:2]) for b in blocks]),
        "blocks.0.up, or changed its shape",
    ),
    "none": (None, "embedding.weight is on the meta device.*Pass init="),
    "no function": ("xavier", "Pass a function that fills one module"),
    "no bias": (skipping("bias"), "init left .*bias without values"),
    "no mask": (skipping("mask"), "init left blocks.2.mask without values"),
    "no count": (skipping("count"), "init left count without values"),
    "replacing": (replacing, "init replaced a parameter of embedding.*in place"),
    "failing": (failing_on_rank_1, "no such file"),
}


@case(stage=[1, 3], wrong=WRONG)
def test_a_wrong_init_raises_on_every_rank_and_a_right_one_then_works(stage, wrong):
    function, message = WRONG[wrong]
    plain, model = filled_plainly(), on_meta()
    with pytest.raises(
        (AttributeError, ValueError, TypeError, OSError, RuntimeError), match=message
    ) as caught:
        distopt.ZeroOptimizer(model, sgd(model), stage=stage, init=function)
    # A notebook keeps the traceback, and so all that the failed call had built.
    assert caught.tb is not None
    torch.manual_seed(3)
    assert_same(*check_training(model, plain, stage=stage, init=init))


@case()
def test_arguments_that_make_no_sense():
    model = Net().to(distopt.device())
    with pytest.raises(ValueError, match="device is 'meta'"):
        distopt.ZeroOptimizer(model, None, stage=3, device="meta")
    with pytest.warns(UserWarning, match="init is not used"):
        distopt.ZeroOptimizer(model, None, stage=3, init=init)
