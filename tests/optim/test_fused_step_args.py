"""Every path honours what ZeRO asks of a step: copies, a factor, and sums over shards."""

import pytest
import torch

import distopt
from distopt.optim.kernels.choice import kernels_for
from distopt.optim.kernels.chunks import chunk_length
from distopt.optim.shard import FusedStepArgs
from tests.optim.reference import array
from tests.optim.support import (
    PATHS,
    assert_matches,
    assert_near,
    build,
    each_optimizer,
    every_path,
    gradient_for,
    no_fallback,
    random,
    references,
)

pytestmark = [no_fallback, pytest.mark.slow]


@every_path
@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_step_scales_gradients_follows_edits_and_writes_the_copies(dtype, case, path):
    masters = [random(n) for n in (0, 1, 50, 4099, 7)]
    # The last has no copy, as an fp32 layer in a 16-bit model.
    copies = [master.to(dtype) for master in masters[:-1]]
    optimizer, expected = build(case, path, masters), references(case, masters)
    by_id = {id(master): copy for master, copy in zip(masters, copies, strict=False)}
    optimizer._fused_args = FusedStepArgs(by_id, torch.tensor(1 / 64, dtype=torch.float64))
    for step in range(3):
        copies[2][step::5] += 1
        expected[2].weight[step::5] = array(copies[2][step::5])
        for master, reference in zip(masters, expected, strict=True):
            gradient = gradient_for(master)
            master.grad = gradient * 64
            reference.step(gradient)
        given = [master.grad.clone() for master in masters]
        optimizer.step()
        assert_matches(optimizer, masters, expected)
        assert all(map(torch.equal, given, [master.grad for master in masters]))
        assert all(map(torch.equal, copies, [master.to(dtype) for master in masters]))


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_copies_are_rounded_as_torch_rounds(dtype, path, device):
    """At every value of the dtype, at every tie between two, and just beside those."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (values[:-1].double() / 2 + values[1:].double() / 2).float()
    beside = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    wanted = torch.cat([values, ties, *beside, torch.tensor([65520.0, 3.4e38])]).to(device)
    master = torch.zeros_like(wanted)
    master.grad, copy = -wanted, master.to(dtype)
    optimizer = distopt.SGD([master], lr=1, **PATHS[path])
    optimizer._fused_args = FusedStepArgs({id(master): copy})
    optimizer.step()
    torch.testing.assert_close(copy, wanted.to(dtype), rtol=0, atol=0, equal_nan=True)


@every_path
def test_lamb_on_pieces_takes_the_norms_of_whole_tensors_from_one_call(path):
    """One optimizer holds both halves of each tensor, and the sum adds each row to its twin."""
    wholes = [random(n) * size for n, size in [(10, 1), (6, 2), (9, 0.3), (8, 1.5), (5, 1)]]
    expected = references("lamb", wholes)
    cuts = [4, 0, 9, 1, 2]
    halves = [[whole[:cut], whole[cut:]] for whole, cut in zip(wholes, cuts, strict=True)]
    groups = [[piece for pair in pairs for piece in pair] for pairs in (halves[:3], halves[3:])]
    optimizer = build("lamb", path, [{"params": params} for params in groups])
    tables = []

    def add_twins(table):
        tables.append(table.clone())
        return table.view(-1, 2, 2).sum(1).repeat_interleave(2, dim=0)

    optimizer._fused_args = FusedStepArgs(sum_over_shards=add_twins)
    # The second tensor misses a step, which puts its rows in another kernel call.
    for step, stepped in enumerate([(0, 2, 3), (0, 1, 2, 3), (0, 1, 2, 3)]):
        for index in stepped:
            gradient, (low, high) = gradient_for(wholes[index]), halves[index]
            low.grad, high.grad = gradient[: cuts[index]], gradient[cuts[index] :]
            expected[index].step(gradient)
        squares = [piece.double().square().sum() for i in stepped for piece in halves[i]]
        optimizer.step()
        assert len(tables) == step + 1
        torch.testing.assert_close(tables[-1][:, 0], torch.stack(squares))
    for whole, reference in zip(wholes, expected, strict=True):
        assert_near(whole, reference.weight)


@every_path
def test_lamb_joins_the_sum_even_without_a_gradient(path):
    optimizer, tables = build("lamb", path, [random(3)]), []
    optimizer._fused_args = FusedStepArgs(
        sum_over_shards=lambda table: tables.append(table) or table
    )
    optimizer.step()
    assert [table.shape for table in tables] == [(0, 2)]


@pytest.mark.parametrize("path", ["loop", "foreach"])
@each_optimizer
def test_the_host_reads_nothing_from_the_device_and_makes_nothing_elsewhere(case, path):
    """The meta device has no values to read, and its tensors don't mix with the CPU's."""
    masters = [torch.empty(5, device="meta") for _ in range(3)]
    optimizer = build(case, path, masters)
    optimizer.param_groups[0]["lr"] = torch.empty(1, device="meta")
    copies = {id(masters[1]): masters[1].bfloat16()}
    optimizer._fused_args = FusedStepArgs(copies, torch.tensor(0.5), lambda table: table * 2)
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer.step()
    optimizer.step()
    for master in masters:
        state = optimizer.state[master]
        assert state and all(value.is_meta == (key != "step") for key, value in state.items())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_sums_of_squares_neither_overflow_nor_hide_an_overflow(dtype, fused, device):
    shapes = [(0,), (), (37,), (chunk_length(device) + 5,), (40, 30)]
    tensors = [random(*shape, dtype=dtype) for shape in shapes]
    huge = torch.full((3000,), min(torch.finfo(dtype).max, 1e38), dtype=dtype, device=device)
    tensors += [tensors[-1].t(), tensors[-1][::2, ::3], huge]
    expected = torch.tensor([(array(tensor) ** 2).sum() for tensor in tensors], device=device)
    kernels = kernels_for(device, fused=fused)
    torch.testing.assert_close(kernels.sums_of_squares(tensors), expected, rtol=1e-6, atol=0)

    tensors[2][36], tensors[3][-2] = torch.nan, -torch.inf
    finite = kernels.sums_of_squares(tensors).isfinite()
    assert (~finite).nonzero().flatten().tolist() == [2, 3]
    assert kernels.sums_of_squares([]).shape == (0,)
