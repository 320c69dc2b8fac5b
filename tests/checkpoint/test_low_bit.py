"""Checkpoints of 8-bit state and 24-bit masters."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distopt
from tests.optim import low_bit_reference as reference
from tests.zero.low_bit import (
    LEAST,
    ByHand,
    adamw8,
    assert_equal,
    assert_trained_alike,
    train,
    wrapped,
)
from tests.zero.support import Net


def things_of(model, optimizer):
    return {"model": model, "optimizer": optimizer}


def adamw32(params):
    return adamw8(params, state_bits=32)


def torchs(params):
    return torch.optim.AdamW(params, lr=0.01)


def assert_same_moments(coded, wide, *, exactly):
    """The codes stand for the 32-bit state, or are the nearest to it."""
    assert coded.keys() == wide.keys()
    for number, state in wide.items():
        assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
        assert state["step"] == coded[number]["step"]
        for name in ("exp_avg", "exp_avg_sq"):
            codes, scales = (
                coded[number][f"{name}_codes"].flatten(),
                coded[number][f"{name}_scales"],
            )
            values = state[name].flatten().cpu().double()
            if exactly:
                torch.testing.assert_close(
                    values, reference.decode(codes, scales), rtol=1e-6, atol=0
                )
            else:
                reference.assert_encodes(codes, scales, values, nearest=True)


def save_both(folder):
    for name, make in (("8", adamw8), ("32", adamw32)):
        model, optimizer = wrapped(make, stage=2, **LEAST)
        train(model, optimizer)
        distopt.save(folder / name, things_of(model, optimizer))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With one thread in every process: the last bits of a gradient depend on their number."""
    folder, threads = tmp_path_factory.mktemp("low_bit"), torch.get_num_threads()
    torch.set_num_threads(1)
    distopt.launch(save_both, folder, world_size=2, device="cpu")
    yield folder
    torch.set_num_threads(threads)


def load_everywhere(folder):
    coded, wide = ByHand(**LEAST), ByHand(adamw32, **LEAST)
    coded.train()
    wide.train()
    for stage, offload in ((0, False), (1, True), (3, False), (3, "all")):
        model, optimizer = wrapped(stage=stage, offload=offload, **LEAST)
        train(model, optimizer, [7] * (stage == 1))
        distopt.load(folder / "8", things_of(model, optimizer))
        assert_trained_alike(model, optimizer, coded)

        distopt.load(folder / "32", things_of(model, optimizer))
        assert optimizer.param_groups[0]["state_bits"] == 8
        found = optimizer.state_dict()["state"]
        assert_same_moments(found, wide.optimizer.state_dict()["state"], exactly=False)
        optimizer.load_state_dict(wide.optimizer.state_dict())
        assert_equal(optimizer.state_dict()["state"], found)
        train(model, optimizer, [3])

    for stage, make in ((2, adamw32), (3, torchs)):
        model, optimizer = wrapped(make, stage=stage, dtype=torch.bfloat16)
        distopt.load(folder / "8", things_of(model, optimizer))
        assert "state_bits" not in optimizer.param_groups[0]
        found = optimizer.state_dict()["state"]
        assert_same_moments(coded.optimizer.state_dict()["state"], found, exactly=True)
        optimizer.load_state_dict(coded.optimizer.state_dict())
        assert_equal(optimizer.state_dict()["state"], found)
        train(model, optimizer, [3])


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_any_ranks_load_the_same_bits_or_convert_them(folder, ranks):
    distopt.launch(load_everywhere, folder, world_size=ranks, device="cpu")


def resume(folder):
    by_hand = ByHand(**LEAST)
    by_hand.train(range(6))
    model, optimizer = wrapped(stage=3, **LEAST)
    distopt.load(folder / "8", things_of(model, optimizer))
    train(model, optimizer, range(3, 6))
    assert_trained_alike(model, optimizer, by_hand)


@pytest.mark.slow
def test_a_run_goes_on_bit_for_bit(folder):
    distopt.launch(resume, folder, world_size=4, device="cpu")


def test_the_files_hold_the_codes_and_an_export_rounds_as_the_step_does(folder, tmp_path):
    held = [
        each for file in (folder / "8").glob("*.safetensors") for each in load_file(file).values()
    ]
    assert {torch.int8, torch.uint8} <= {each.dtype for each in held}
    by_hand = ByHand(**LEAST)
    by_hand.train()
    distopt.export(folder / "8", tmp_path / "model.safetensors", dtype=torch.bfloat16)
    exported = load_file(tmp_path / "model.safetensors")
    assert_equal(exported, {name: by_hand.model.state_dict()[name] for name in exported})


@pytest.mark.parametrize("make", [adamw8, adamw32, torchs])
def test_a_plain_optimizer_loads_them(folder, make):
    coded, model = ByHand(**LEAST), Net()
    coded.train()
    optimizer, expected = make(model.parameters()), coded.optimizer.state_dict()["state"]
    distopt.load(folder / "8", things_of(model, optimizer))
    if make is adamw8:
        assert_equal(optimizer.state_dict()["state"], expected)
    else:
        assert_same_moments(expected, optimizer.state_dict()["state"], exactly=True)
    train(model, optimizer)


@pytest.mark.parametrize("through", ["a checkpoint", "a state dict"])
@pytest.mark.parametrize("wraps", [False, True])
def test_codes_are_grouped_anew_for_another_memory_format(tmp_path, through, wraps):
    def build(memory_format):
        torch.manual_seed(0)
        model = nn.Conv2d(6, 4, 3, bias=False).to(memory_format=memory_format)
        optimizer = adamw8(model.parameters())
        return model, distopt.ZeroOptimizer(model, optimizer) if wraps else optimizer

    def moment(optimizer, order):
        state = optimizer.state_dict()["state"][0]
        codes = state["exp_avg_codes"].permute(order)
        values = reference.decode(codes.flatten(), state["exp_avg_scales"]).view(codes.shape)
        return values.permute([order.index(dim) for dim in range(4)])

    model, optimizer = build(torch.channels_last)
    (model(torch.randn(2, 6, 5, 5)) * 10.0 ** -torch.arange(4).view(4, 1, 1)).sum().backward()
    optimizer.step()
    other_model, other = build(torch.contiguous_format)
    if through == "a checkpoint":
        distopt.save(tmp_path, things_of(model, optimizer))
        distopt.load(tmp_path, things_of(other_model, other))
    else:
        other.load_state_dict(optimizer.state_dict())
    before = moment(optimizer, [0, 2, 3, 1])
    assert (moment(other, [0, 1, 2, 3]) - before).abs().max() < 0.01 * before.abs().max()
