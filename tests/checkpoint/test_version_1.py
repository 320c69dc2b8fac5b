"""Every release must load the checkpoint in ``version_1/``. Never write that folder again.

Three ranks saved it at stage 3 in bf16, after two steps of SGD with momentum 0.5 and a rate of
1/8, in which every gradient was 1. So each weight has fallen by 1/8 + 3/16 from ``start``.
"""

import json
import math
import zlib
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import distopt
from tests.checkpoint.support import assert_identical

FOLDER = Path(__file__).parent / "version_1"
FALL = 1 / 8 + 3 / 16
VALUES = [
    *(None, True, 2**70, 0.1, -math.inf, 1j, "é", b"\xff", (1, [2]), {1: "a"}, Counter([3])),
    *(OrderedDict(a=1), {1}, frozenset([2]), deque([1], 2), range(3), Path("a/b")),
    *(torch.Size([2]), torch.float16, torch.device("cpu"), np.arange(2.0), np.float32(0.5)),
    torch.eye(2),
]


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(5, 6), nn.Linear(5, 6, bias=False)
        self.tied.weight = self.first.weight
        self.picture = nn.Conv2d(2, 3, 2, bias=False)
        self.register_buffer("count", torch.tensor(0))


def start(param):
    """Too fine for bf16, so that only the masters hold it."""
    return 1 + torch.arange(param.numel()).view(param.shape) / 1024


def trained_weights():
    names = Tiny().named_parameters(remove_duplicate=False)
    return {name: start(param) - FALL for name, param in names} | {"count": torch.tensor(7)}


def load_and_check():
    model = Tiny().to(distopt.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    optimizer = distopt.ZeroOptimizer(model, optimizer, loss_scaler=distopt.DynamicLossScaler())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    values = distopt.load(FOLDER, {"model": model, "optimizer": optimizer, "schedule": schedule})

    assert_identical(dict(model.state_dict()), trained_weights())
    saved = optimizer.state_dict()
    momenta = [{"momentum_buffer": torch.full(p.shape, 1.5)} for p in model.parameters()]
    assert_identical(saved["state"], dict(enumerate(momenta)))
    assert (saved["param_groups"][0]["lr"], saved["param_groups"][0]["momentum"]) == (1 / 8, 0.5)
    assert (saved["loss_scaler"]["loss_scale"], saved["loss_scaler"]["clean_steps"]) == (4, 2)
    assert (schedule.last_epoch, schedule.milestones) == (2, Counter([5]))
    assert list(map(repr, values.pop("values"))) == list(map(repr, VALUES))
    assert torch.equal(values.pop("sparse").to_dense(), torch.eye(2))
    return values


def test_it_loads_in_one_process():
    with pytest.warns(UserWarning, match=r"left out things\['own'\]"):
        assert load_and_check() == {}


@pytest.mark.slow
def test_it_loads_on_its_own_ranks():
    found = distopt.launch(load_and_check, world_size=3)
    assert [values["own"].item() for values in found] == [0, 1, 2]


def test_it_exports(tmp_path):
    distopt.export(FOLDER, tmp_path / "model.safetensors")
    expected = {name: each for name, each in trained_weights().items() if name != "tied.weight"}
    assert_identical(load_file(tmp_path / "model.safetensors"), expected)


def test_the_reader_on_the_formats_page_reads_it():
    page = (Path(__file__).parents[2] / "docs" / "checkpoint_format.md").read_text()
    namespace = {}
    exec(page.split("```python\n")[1].split("```")[0], namespace)
    for key in ("tied.weight", "picture.weight"):
        assert_identical(namespace["read_weight"](FOLDER, key), trained_weights()[key])


def test_its_checksums_are_those_that_the_page_describes():
    manifest = json.loads((FOLDER / "manifest.json").read_text())
    stated = manifest.pop("crc32")
    assert stated == f"{zlib.crc32(json.dumps(manifest, separators=(',', ':')).encode()):08x}"
    for file in manifest["files"]:
        data = (FOLDER / file["name"]).read_bytes()
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        assert (file["bytes"], file["header_crc32"]) == (len(data), f"{zlib.crc32(header):08x}")
        with safe_open(FOLDER / file["name"], "numpy") as shard:
            names, sums = shard.keys(), shard.metadata()
            assert [sums[n] for n in names] == [
                f"{zlib.crc32(shard.get_tensor(n).tobytes()):08x}" for n in names
            ]
