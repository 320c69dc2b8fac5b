"""How our optimizers behave with ``state_bits=8``, beside torch's in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import distopt
from distopt.optim.like_deepspeed import FusedAdam
from tests.optim import low_bit_reference as reference

PATHS = [{"foreach": False}, pytest.param({"fused": True}, marks=pytest.mark.slow)]


def updates(gradients, path, **settings):
    """Each step's update in units of the rate: with 8 bits, and by torch in float64."""
    ours, theirs = (nn.Parameter(torch.zeros_like(gradients[0], dtype=d)) for d in (None, float))
    pairs = [
        (ours, distopt.Adam([ours], lr=1.0, state_bits=8, **path, **settings)),
        (theirs, torch.optim.Adam([theirs], lr=1.0, **settings)),
    ]
    found = [], []
    for gradient in gradients:
        for (param, optimizer), steps in zip(pairs, found, strict=True):
            param.grad = gradient.to(param.dtype)
            optimizer.step()
            steps.append(param.detach().double().clone())
            param.data.zero_()
    return tuple(map(torch.stack, found))


@pytest.mark.parametrize("path", PATHS)
def test_a_quiet_element_beside_a_loud_one_gets_no_oversized_update(path):
    torch.manual_seed(0)
    sizes = torch.logspace(0, -6, 32).repeat(8)
    noise = torch.randn(300, 256)
    # The loud ones change sign, so quiet first moments get codes where second ones wouldn't.
    noise[:, ::32] = (-1.0) ** torch.arange(300)[:, None]
    ours, theirs = updates(sizes * (noise + (sizes < 0.01)), path)
    assert ours.abs().max() < 2 * theirs.abs().max()


@pytest.mark.parametrize("path", PATHS)
def test_a_slow_second_moment_follows_the_gradients(path):
    """At beta2=0.999 it moves by less than a code a step."""
    torch.manual_seed(0)
    gradients = torch.randn(1500, 128)
    gradients[200:] *= 0.1 * torch.linspace(0.3, 3, 32).repeat(4)
    ours, theirs = updates(gradients, path)
    ratios = ours[-200:].square().mean(0).sqrt() / theirs[-200:].square().mean(0).sqrt()
    assert 0.97 < ratios.median() < 1.03
    assert ratios.min() > 0.8
    assert ratios.max() < 1.25


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("momentum", [0.9, 0.99])
def test_sgds_quiet_momentum_dies_away_and_a_faint_gradient_counts(path, momentum):
    ours, theirs = (nn.Parameter(torch.zeros(32, dtype=dtype)) for dtype in (None, float))
    optimizers = [
        distopt.SGD([ours], 0.01, momentum, state_bits=8, **path),
        torch.optim.SGD([theirs], 0.01, momentum),
    ]
    for step in range(1500):
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            param.grad = torch.ones_like(param)
            param.grad[:8], param.grad[8:16] = step < 20, 5e-3
            optimizer.step()
    ratios = (ours / theirs).detach().view(4, 8).mean(1)
    torch.testing.assert_close(ratios, torch.ones_like(ratios), rtol=0.15, atol=0)


def test_the_first_step_is_exact_also_without_bias_correction():
    weights = [nn.Parameter(torch.ones(70)) for _ in range(2)]
    for weight, bits in zip(weights, (8, 32), strict=True):
        weight.grad = torch.linspace(-1, 2, 70)
        optimizer = FusedAdam([weight], bias_correction=False, state_bits=bits)
        optimizer.step()
        if bits == 8:
            state = optimizer.state[weight]
            exact = 0.1 * weight.grad.double()
            reference.assert_encodes(state["exp_avg_codes"], state["exp_avg_scales"], exact)
    assert torch.equal(*weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [distopt.AdamW, distopt.SGD])
def test_a_state_dict_and_a_pickle_go_on_bit_for_bit(kind, dtype):
    def train(optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            for param in optimizer.param_groups[0]["params"]:
                param.grad = 1e-3 * torch.randn_like(param)
            optimizer.step()
        return optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]

    def build(params):
        return kind(
            params, lr=0.1, state_bits=8, **({"momentum": 0.9} if kind is distopt.SGD else {})
        )

    first = build([nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in [(), (0,), (9, 11)]])
    params, _ = train(first, range(2))
    loaded, pickled = build(copy.deepcopy(params)), pickle.loads(pickle.dumps(first))
    loaded.load_state_dict(copy.deepcopy(first.state_dict()))
    expected = train(first, range(2, 4))
    for other in (loaded, pickled):
        torch.testing.assert_close(train(other, range(2, 4)), expected, rtol=0, atol=0)


def test_torchs_state_is_converted_and_torch_does_not_take_codes_for_moments():
    weight = nn.Parameter(torch.ones(40))
    weight.grad = torch.linspace(-1, 2, 40)
    theirs, ours = torch.optim.AdamW([weight]), distopt.AdamW([weight], state_bits=8)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        coded = (ours.state[weight][f"{name}_{part}"] for part in ("codes", "scales"))
        reference.assert_encodes(*coded, theirs.state[weight][name].double(), nearest=True)
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError):
        theirs.step()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_are_refused_when_it_is_built(dtype):
    with pytest.raises(TypeError, match="Put it in a group with state_bits=32"):
        distopt.Adam([nn.Parameter(torch.ones(2, dtype=dtype))], state_bits=8)


def test_a_sparse_gradient_and_a_change_of_bits_are_refused():
    embedding = nn.Embedding(3, 2, sparse=True)
    optimizer = distopt.SGD(embedding.parameters(), momentum=0.9, state_bits=8)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="state_bits=32"):
        optimizer.step()
    embedding.weight.grad = embedding.weight.grad.to_dense()
    optimizer.step()
    optimizer.param_groups[0]["state_bits"] = 32
    with pytest.raises(ValueError, match="change state_bits"):
        optimizer.step()
