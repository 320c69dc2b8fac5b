"""A load while someone else saves gets the old checkpoint or the new one."""

import itertools
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distopt
from distopt.checkpoint import manifest, reader, shards
from tests.checkpoint.support import shards_in

#: The calls before which a whole save takes place, and the step that is then loaded.
MOMENTS = {
    "manifest read": (manifest, "parse", 2),
    "shard opened": (reader, "try_lock", 2),
    "shard locked": (reader, "check_size", 1),
    "header read": (shards, "parse_json", 1),
}


def save_step(folder, step):
    model = nn.Linear(3, 3)
    for param in model.parameters():
        nn.init.constant_(param, step)
    distopt.save(folder, {"model": model, "step": step}, collective=False)


def before_first(patch, owner, name, action):
    original, calls = getattr(owner, name), itertools.count()

    def stand_in(*args, **kwargs):
        if not next(calls):
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, name, stand_in)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("call", ["load", "export"])
def test_a_save_at_any_moment(tmp_path, monkeypatch, moment, call):
    (owner, name, step), folder, model = MOMENTS[moment], tmp_path / "run", nn.Linear(3, 3)
    save_step(folder, 1)
    before_first(monkeypatch, owner, name, lambda: save_step(folder, 2))
    if call == "load":
        assert distopt.load(folder, {"model": model}) == {"step": step}
    else:
        distopt.export(folder, tmp_path / "out")
        model.load_state_dict(load_file(tmp_path / "out"))
    assert torch.cat([model.weight.flatten(), model.bias]).unique().tolist() == [step]
    assert distopt.load(folder, {}) == {"step": 2}
    # What the load has kept from being deleted goes with the next save.
    save_step(folder, 3)
    assert (len(shards_in(folder)), len(os.listdir(folder))) == (1, 2)


def test_a_first_save_that_ends_while_the_folder_is_searched(tmp_path, monkeypatch):
    before_first(monkeypatch, reader, "why_no_manifest", lambda: save_step(tmp_path, 1))
    assert distopt.load(tmp_path, {}) == {"step": 1}
