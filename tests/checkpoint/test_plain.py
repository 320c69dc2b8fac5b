"""In one plain process: values, models and optimizers of many makes."""

import collections
import copy
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import distopt
from tests.checkpoint.support import Run, assert_identical, manifest_of, shards_in
from tests.zero.support import Net

VALUES = [
    *(None, True, 0, -(2**130), 0.1, -0.0, 1.0, 5e-324, math.inf, -math.inf, math.nan, 1 - 2j),
    *("", "inf", '"]}\\ \u2028\ud800é', b"\0\xff", Path("a/b"), range(1, 9, 2)),
    *((0.9, 0.999), [(), [], {}], {1: "a", "1": "b", (1, None): "c"}, {3, 4}, frozenset("a")),
    *({"tensor": "/x"}, {"by_rank": [1]}, collections.Counter([3, 3]), collections.deque([1], 5)),
    *(collections.OrderedDict(b=1, a=2), torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)),
    *(np.float32(0.1), np.float64(0.1), np.bool_(True), np.arange(6, dtype=np.uint32)[::-2]),
    *(np.array(3), np.zeros((0, 2)), np.ones((2, 3), order="F")),
]


def through(folder, value):
    distopt.save(folder, {"value": value})
    return distopt.load(folder, {})["value"]


def test_values_keep_their_types_and_bits(tmp_path):
    assert list(map(repr, through(tmp_path, VALUES))) == list(map(repr, VALUES))


def test_tensors_keep_their_dtypes_and_bits(tmp_path, device):
    noise = torch.randint(256, (4, 96), dtype=torch.uint8, device=device)
    names = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "int64", "complex128"]
    tensors = {name: noise.view(getattr(torch, name)) for name in names}
    for name, found in through(tmp_path, tensors).items():
        assert (found.dtype, found.device) == (tensors[name].dtype, noise.device)
        assert torch.equal(found.view(torch.uint8), noise)


def test_views_of_every_kind(tmp_path, device):
    base = torch.randn(3, 4, 5, device=device)
    views = [base.permute(2, 0, 1), base[:, ::2, 1], base[0, :, 0], base[0, 0, 0], base[:0]]
    views += [base[:1].expand(2, 4, 5), base > 0, base.cfloat().mul(1j).conj(), base.to_sparse()]
    assert_identical(through(tmp_path, views), views)
    keys = {1: base[0], "1": base[1], "a/b": base[2], "a": {"b": -base[2]}}
    assert_identical(through(tmp_path, keys), keys)
    base.resize_(1000)  # Tensor.numpy would have forbidden it.


def test_a_small_view_writes_no_more_than_itself(tmp_path, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(200, 200)).to(device)
    optimizer = distopt.ZeroOptimizer(model, torch.optim.SGD(model.parameters()))
    for layer in (model[0], model[0].state_dict(), torch.zeros(10**5)[:20]):
        distopt.save(tmp_path, {"layer": layer})
        assert shards_in(tmp_path)[0].stat().st_size < 500
    assert optimizer.memory().weights > 160_000


def test_safetensors_reads_a_shard(tmp_path):
    tensors = {"flag": torch.tensor([True]), "wide": torch.arange(3.0).double(), "e": torch.ones(0)}
    distopt.save(tmp_path, tensors)
    found = load_file(shards_in(tmp_path)[0])
    assert_identical(found, {"/flag": tensors["flag"], "/wide": tensors["wide"]})


def test_a_tensor_of_many_blocks_is_cast_on_its_way(tmp_path, device):
    first, second = nn.Linear(2100, 2100, device=device), nn.Linear(2100, 2100, device=device)
    distopt.save(tmp_path, {"model": first})
    distopt.load(tmp_path, {"model": second.bfloat16()})
    assert_identical(second.weight, first.weight.bfloat16())
    distopt.export(tmp_path, tmp_path / "out", dtype=torch.bfloat16)
    assert_identical(load_file(tmp_path / "out"), dict(second.state_dict()))


@pytest.mark.slow
def test_compiled_models_have_the_plain_models_keys(tmp_path):
    def compiled(seed):
        run = Run(seed=seed)
        plain = run.model
        plain.blocks[0] = torch.compile(plain.blocks[0], backend="eager")
        run.model = torch.compile(plain, backend="eager")
        return run

    first, second, third = Run().train([0]), compiled(1), Run(seed=2)
    distopt.save(tmp_path, first.things)
    distopt.load(tmp_path, second.things)
    distopt.save(tmp_path, second.things)
    distopt.load(tmp_path, third.things)
    assert_identical(third.state(), first.state())


def test_a_model_whose_state_dict_renames_its_parameters(tmp_path):
    def wrapped():
        model = Net()
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        return model

    first, second = Run(3, build=wrapped).train([0]), Run(seed=1)
    distopt.save(tmp_path, first.things)
    with torch.inference_mode():
        distopt.load(tmp_path, second.things)
    assert_identical(second.train([1]).model.state_dict(), first.train([1]).model.state_dict())


class Fussy(nn.Linear):
    """With extra state, a child named as DDP names its own, and a hook for after a load."""

    def __init__(self):
        super().__init__(2, 2)
        self.module, self.note, self.total = nn.BatchNorm1d(2), None, None
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.register_load_state_dict_post_hook(
            lambda module, _: setattr(module, "total", module.weight.sum().item())
        )

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_extra_state_and_hooks(tmp_path):
    first, second = Fussy(), Fussy()
    first.note, cache = (1, "two"), second.cache.clone()
    first.module(torch.randn(4, 2))
    distopt.save(tmp_path, {"model": first})
    distopt.load(tmp_path, {"model": second})
    assert (second.note, second.total) == (first.note, first.weight.sum().item())
    assert_identical(second.module.state_dict(), first.module.state_dict())
    assert torch.equal(second.cache, cache)
    assert "module.weight" in manifest_of(tmp_path)["things"]["model"]["parameters"]


def test_parameters_are_matched_by_name(tmp_path):
    def backwards(model):
        return torch.optim.AdamW(list(model.parameters())[::-1], lr=0.5)

    first, second = Run().train([0]), Run(optimizer=backwards, seed=1)
    distopt.save(tmp_path, first.things)
    distopt.load(tmp_path, second.things)
    assert_identical(second.state(), first.state())


class WideMomentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param].update(sum=torch.randn(param.shape), seen=torch.tensor([2**20 + 1]))


def test_fp32_state_of_bf16_weights_stays_fp32(tmp_path):
    model = nn.Linear(3, 3).bfloat16()
    first, second = WideMomentum(model.parameters()), WideMomentum(model.parameters())
    first.step()
    distopt.save(tmp_path, {"optimizer": first})
    distopt.load(tmp_path, {"optimizer": second})
    assert_identical(second.state_dict()["state"], first.state_dict()["state"])


def test_masters_load_into_a_plain_bf16_model_rounded(tmp_path):
    first = Run(1, dtype=torch.bfloat16).train([0])
    second = Run(seed=1, build=lambda: Net().bfloat16())
    distopt.save(tmp_path, first.things)
    distopt.load(tmp_path, second.things)
    assert_identical(second.model.state_dict(), first.model.state_dict())
    moment = second.train([1]).optimizer.state[second.model.head.bias]["exp_avg"]
    assert moment.dtype == torch.bfloat16


@pytest.mark.parametrize("stage", [None, 1])
def test_our_optimizer_takes_torchs_state_and_keeps_its_own_path(tmp_path, stage):
    first = Run(optimizer=lambda m: torch.optim.AdamW(m.parameters(), fused=True)).train([0])
    second = Run(stage, lambda m: distopt.AdamW(m.parameters(), foreach=False), seed=1)
    distopt.save(tmp_path, first.things)
    distopt.load(tmp_path, second.things)
    assert_identical(second.state(), first.state())
    assert not second.optimizer.param_groups[0]["fused"]
    torch.testing.assert_close(second.train([1]).state(), first.train([1]).state())


def test_lbfgs_whose_state_holds_lists(tmp_path):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.eye(3)).sub(1).pow(4).sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        return copy.deepcopy(model.state_dict())

    first, second = (
        {"model": model, "optimizer": torch.optim.LBFGS(model.parameters(), max_iter=3)}
        for model in (nn.Linear(3, 3), nn.Linear(3, 3))
    )
    step(**first)
    distopt.save(tmp_path, first)
    distopt.load(tmp_path, second)
    assert_identical(step(**second), step(**first))


def test_plain_values_in_things_are_returned_and_a_part_can_be_loaded(tmp_path):
    first, second = Run().train([0]), Run(seed=1)
    distopt.save(tmp_path / "new" / "folder", {**first.things, "step": 5})
    things = {"model": second.model, "step": 0, "epoch": 0}
    assert distopt.load(str(tmp_path / "new" / "folder"), things) == {"step": 5}
    assert_identical(second.state(), {**first.state(), "state": {}})


@pytest.mark.slow
def test_a_save_as_the_program_exits(tmp_path):
    program = (
        "import atexit, sys, torch, distopt\n"
        "distopt.save(sys.argv[1], {})\n"
        "atexit.register(distopt.save, sys.argv[1], {'large': torch.ones(2**23)})"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert not done.stderr
    assert (distopt.load(tmp_path, {})["large"].sum(), len(shards_in(tmp_path))) == (2**23, 1)
