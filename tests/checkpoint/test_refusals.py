"""A damaged checkpoint, or one that doesn't fit, raises before anything has changed."""

import json
import pickle
import shutil

import pytest
import torch
from torch import nn

import distopt
from distopt.checkpoint import manifest
from distopt.checkpoint.folder import Replacement
from tests.checkpoint.support import (
    Run,
    assert_identical,
    manifest_of,
    rewrite_manifest,
    shards_in,
)
from tests.zero.support import Net


def with_schedule(run):
    return {**run.things, "schedule": torch.optim.lr_scheduler.StepLR(run.optimizer, 10)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("original"), Run()
    things = with_schedule(run)
    run.train([0])
    things["schedule"].step()
    distopt.save(folder, {**things, "step": 1, "zone": things["schedule"]})
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def check_refused(folder, message, run=None, **more):
    run = run or Run(seed=1).train([7])
    things, before = {**with_schedule(run), **more}, run.state()
    with pytest.raises(ValueError, match=message):
        distopt.load(folder, things)
    assert_identical(run.state(), before)
    assert things["schedule"].last_epoch == 0


def test_a_flipped_bit_anywhere_is_noticed(folder):
    run = Run(seed=1).train([7])
    for file in folder.iterdir():
        data = file.read_bytes()
        for place in [*range(0, len(data), len(data) // 25), 7, len(data) - 2]:
            file.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
            check_refused(folder, file.name, run)
        file.write_bytes(data)


@pytest.mark.parametrize("length", [0, 5, 100, -2])
def test_a_file_cut_short(folder, length):
    for file in folder.iterdir():
        data = file.read_bytes()
        file.write_bytes(data[:length])
        check_refused(folder, file.name)
        file.write_bytes(data)


def test_a_missing_file_is_not_taken_for_no_checkpoint(folder):
    (shard,) = shards_in(folder)
    shard.unlink()
    check_refused(folder, f"{shard.name}' is missing")
    (folder / "manifest.json").unlink()
    (folder / "manifest.json").symlink_to("not fetched yet")
    check_refused(folder, "manifest.json' is missing")


def test_a_shard_of_another_save(folder, tmp_path):
    distopt.save(tmp_path / "other", Run(seed=5).train([0]).things)
    shutil.copy(*shards_in(tmp_path / "other"), *shards_in(folder))
    check_refused(folder, "checksum of its header")


def test_no_checkpoint(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
            distopt.load(folder, {})
    (tmp_path / "run.pt").write_bytes(pickle.dumps({}))
    for call, kind in [(distopt.save, NotADirectoryError), (distopt.load, ValueError)]:
        with pytest.raises(kind, match="A checkpoint is a folder"):
            call(tmp_path / "run.pt", {})


def test_a_later_version(folder):
    (folder / "manifest.json").write_text(json.dumps({**manifest_of(folder), "version": 2}))
    check_refused(folder, "format version 2.*Upgrade distopt")


@pytest.mark.parametrize("spelling", ["../{name}", "{parent}/{name}", "..\\{name}", "{name}\n"])
def test_a_manifest_names_no_file_outside_its_folder(folder, spelling):
    (shard,) = shards_in(folder)
    shutil.copy(shard, folder.parent)
    name = spelling.format(name=shard.name, parent=folder.parent)
    rewrite_manifest(folder, lambda content: content["files"][0].update(name=name))
    check_refused(folder, "no shard in its folder")
    distopt.save(folder, {})
    assert (folder.parent / shard.name).exists()


def set_value(node):
    return lambda content: content["things"]["step"].update(value=node)


def set_tensor(**fields):
    return lambda content: content["tensors"]["/model/head.bias"].update(fields)


@pytest.mark.parametrize(
    "change",
    [
        set_value({"pickle": "gAROLg=="}),
        set_value({"dtype": "load"}),
        set_value({"tensor": "/nothing"}),
        set_value({"by_rank": []}),
        set_tensor(shape=[2**40], pieces=[[0, 0, 2**40]]),
        set_tensor(pieces=[[0, 0, 5]]),
        set_tensor(pieces=[[0, 0, 5], [0, 5, 11]]),
        set_tensor(pieces=[[-1, 0, 11]]),
        set_tensor(dtype="float64"),
        set_tensor(order=[1]),
        lambda content: content["things"]["optimizer"]["members"][0].pop("groups"),
        lambda content: content.pop("tensors"),
    ],
)
def test_a_manifest_that_breaks_the_format(folder, change):
    rewrite_manifest(folder, change)
    check_refused(folder, "The checkpoint is damaged")


def test_the_limits_of_a_manifest(folder, monkeypatch):
    brackets = '\\"' + "[" * 1000
    rewrite_manifest(folder, set_value([brackets, "\\", brackets]))
    assert distopt.load(folder, {})["step"] == [brackets, "\\", brackets]
    (folder / "manifest.json").write_text("[" * 10**6)
    check_refused(folder, "deeper than the limit of 128")
    with open(folder / "manifest.json", "wb") as file:
        file.truncate(2**26 + 1)
    check_refused(folder, "the limit is 67,108,864")

    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    distopt.save(folder / "small", {"step": 1})
    with pytest.raises(ValueError, match="Save long lists of numbers as tensors"):
        distopt.save(folder / "small", {"step": 2, "losses": [0.5] * 1000})
    assert distopt.load(folder / "small", {}) == {"step": 1}


def test_the_deepest_value_that_saves_also_loads(tmp_path):
    value = None
    for _ in range(32):
        value = {"in": value}
    distopt.save(tmp_path, {"value": value})
    assert distopt.load(tmp_path, {}) == {"value": value}
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        distopt.save(tmp_path, {"value": [value]})


def changed_net(change):
    def build():
        model = Net()
        change(model)
        return model

    return {"build": build}


def two_groups(model):
    first, *rest = model.parameters()
    return torch.optim.AdamW([{"params": [first]}, {"params": rest}])


@pytest.mark.parametrize("stage", [None, 3])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (changed_net(lambda m: setattr(m, "unused", nn.Linear(5, 3))), r"unused.weight.*\(5, 3\)"),
        (changed_net(lambda m: delattr(m, "unused")), "only the checkpoint has unused.bias"),
        (changed_net(lambda m: m.add_module("new", nn.PReLU())), "only the model has new.weight"),
        (changed_net(lambda m: setattr(m.blocks[0], "up", m.blocks[2].up)), "is tied to another"),
        ({"optimizer": two_groups}, r"groups have \[1, 21\] parameters"),
        ({"optimizer": lambda m: torch.optim.Adamax(m.parameters())}, "its class is Adamax"),
    ],
)
def test_another_model_or_optimizer(original, stage, options, message):
    check_refused(original, message, Run(stage, seed=1, **options).train([7]))


def test_things_that_were_not_saved_so(original):
    check_refused(original, "has no 'ema'. It has 'model', 'optimizer'", ema=Net())
    check_refused(original, "is a model, and was saved as a plain value", step=Net())


def test_an_object_that_refuses_its_state_leaves_all_as_they_were(original):
    class Picky:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            state["scale"]

    check_refused(original, r"things\['zone'\] refused its saved state: 'scale'", zone=Picky())


def test_a_model_without_memory(original, tmp_path):
    with torch.device("meta"):
        model = Net()
    with pytest.raises(ValueError, match="has no memory to load into"):
        distopt.load(original, {"model": model})
    for empty in (model, nn.LazyLinear(2)):
        with pytest.raises(ValueError, match="has no values"):
            distopt.save(tmp_path, {"model": empty})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"fn": [print]}, r"things\['value'\]\['fn'\]\[0\] is a builtin.*no pickles"),
        ([nn.ReLU()], "a name of its own"),
        (torch.Generator(), r"get_state\(\)"),
    ],
)
def test_what_would_need_a_pickle_is_refused(folder, value, message):
    with pytest.raises(TypeError, match=message):
        distopt.save(folder, {"value": value})
    assert distopt.load(folder, {}) == {"step": 1}


def test_a_manifest_of_the_users_is_kept_and_a_damaged_one_replaced(folder, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(FileExistsError, match="didn't write"):
        distopt.save(tmp_path, {})
    assert {path.name for path in tmp_path.iterdir()} == {"manifest.json", "run"}
    assert manifest_of(tmp_path) == {"name": "my app"}

    (folder / "manifest.json").write_text((folder / "manifest.json").read_text()[:500])
    distopt.save(folder, {"step": 2})
    assert (distopt.load(folder, {}), len(shards_in(folder))) == ({"step": 2}, 1)


def test_a_journal_leads_to_no_other_file(folder):
    notes = folder / "notes.txt"
    notes.write_text("mine")
    (folder / ".distopt-journal").write_text("notes.txt\n../run/notes.txt\n")
    distopt.save(folder, {})
    (folder / ".distopt-journal").symlink_to(notes)
    with pytest.raises(FileExistsError, match="through a link"):
        distopt.save(folder, {})
    assert notes.read_text() == "mine"


def test_two_saves_at_once(folder):
    other = Replacement(folder)
    other.begin(1)
    with pytest.raises(RuntimeError, match="Another save is writing"):
        distopt.save(folder, {"step": 2})
    other.end()
    assert distopt.load(folder, {}) == {"step": 1}


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="is the URL"):
        distopt.save("s3://bucket/run", {})
    with pytest.raises(TypeError, match="things is a Net"):
        distopt.save(tmp_path, Net())
    with pytest.raises(TypeError, match="has the key 0"):
        distopt.save(tmp_path, {0: 1})
    with pytest.raises(TypeError, match="frozen is 'no'"):
        distopt.save(tmp_path, {}, frozen="no")
