"""Whenever a rank is killed or its disk fails, the old or the new checkpoint loads whole."""

import errno
import os
import resource
import signal
from pathlib import Path

import pytest
import torch

import distopt
from distopt.checkpoint import folder as folders
from distopt.checkpoint import shards
from tests.checkpoint.support import Run, assert_identical, barrier, shards_in, shared_folder
from tests.ranks import Cases

pytestmark = pytest.mark.slow
case = Cases(world_size=2)

USERS_FILES = {"notes.txt", "model.safetensors", "shard-0123456789abcdef-00000.safetensors"}

#: The rank, the call that it gets to (and which one of them), and the step that must then load.
PHASES = {
    "before the journal is synced": (0, folders, "sync", 1, 1),
    "before a shard is opened": (1, shards, "widest_first", 1, 1),
    "in the middle of rank 0's shard": (0, shards, "crc32", 20, 1),
    "in the middle of rank 1's shard": (1, shards, "crc32", 20, 1),
    "before a shard is synced": (1, shards, "sync", 1, 1),
    "while the shards are checked": (0, folders, "_has_arrived", 2, 1),
    "before the manifest is synced": (0, folders, "sync", 2, 1),
    "before the manifest is replaced": (0, os, "replace", 1, 1),
    "after the manifest is replaced": (0, folders, "sync_folder", 2, 2),
    "while the old shards are deleted": (0, Path, "unlink", 3, 2),
}


def sabotage(patch, phase, action):
    rank, owner, name, count, _ = PHASES[phase]
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def stand_in(*args, **kwargs):
        if next(calls) == count:
            action()
        return original(*args, **kwargs)

    if distopt.rank() == rank:
        patch.setattr(owner, name, stand_in)


def save_step(run, folder, step):
    distopt.save(folder, {**run.things, "step": step})


def check_holds(folder, step, expected):
    plain = Run(seed=1)
    assert distopt.load(folder, plain.things, collective=False) == {"step": step}
    assert_identical(plain.state(), expected)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def save_until_killed(folder, phase):
    def die():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    run = Run(2).train([0])
    save_step(run, folder / "run", 1)
    states = {1: run.state(), 2: run.train([1]).state()}
    if distopt.rank() == 0:
        torch.save(states, folder / "states.pt")
    barrier()
    sabotage(pytest.MonkeyPatch(), phase, die)
    save_step(run, folder / "run", 2)


@pytest.mark.parametrize("phase", PHASES)
def test_a_kill(phase, tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    for name in USERS_FILES:
        (folder / name).write_text(name)
    with pytest.raises(distopt.WorkerError):
        distopt.launch(save_until_killed, tmp_path, phase, world_size=2)
    assert (tmp_path / "killed").exists()
    step = PHASES[phase][-1]
    check_holds(folder, step, torch.load(tmp_path / "states.pt")[step])

    # The next save clears up what the killed one has left, and nothing else.
    distopt.save(folder, {"step": 3})
    assert len(names_in(folder) - USERS_FILES - {"manifest.json"}) == 1
    assert all((folder / name).read_text() == name for name in USERS_FILES)
    assert distopt.load(folder, {}) == {"step": 3}


def first_save_until_killed(folder):
    sabotage(pytest.MonkeyPatch(), "before the manifest is replaced", lambda: os._exit(9))
    save_step(Run(2), folder, 1)


def test_a_kill_in_the_first_save_leaves_no_checkpoint(tmp_path):
    with pytest.raises(distopt.WorkerError):
        distopt.launch(first_save_until_killed, tmp_path, world_size=2)
    assert len(shards_in(tmp_path)) == 2
    with pytest.raises(FileNotFoundError):
        distopt.load(tmp_path, {})


def fail():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@case(phase=[phase for phase, (*_, step) in PHASES.items() if step == 1])
def test_a_failure_raises_on_every_rank_and_leaves_the_folder_as_it_was(phase):
    run = Run(2).train([0])
    with shared_folder() as folder:
        save_step(run, folder, 1)
        expected, names = run.state(), names_in(folder)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space") as e:
            sabotage(patch, phase, fail)
            save_step(run.train([1]), folder, 2)
        assert e.value.errno == errno.ENOSPC
        barrier()
        assert names_in(folder) == names
        check_holds(folder, 1, expected)
        save_step(run, folder, 2)
        check_holds(folder, 2, run.state())


@case()
def test_a_file_that_the_system_cuts_short():
    run, limits = Run(2).train([0]), resource.getrlimit(resource.RLIMIT_FSIZE)
    with shared_folder() as folder:
        save_step(run, folder, 1)
        expected = run.state()
        if distopt.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            with pytest.raises(OSError, match=r"File too large.*-00001\.safetensors"):
                distopt.save(folder, {"own": torch.full([2**19], distopt.rank())})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        check_holds(folder, 1, expected)


def test_files_are_synced_before_the_manifest_and_that_before_the_old_go(tmp_path, monkeypatch):
    """A power cut loses all that was not synced, so the order is the guarantee."""
    distopt.save(tmp_path, {"step": torch.tensor(1)})
    (old,), events = shards_in(tmp_path), []

    def watch(name, describe):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (events.append(describe(*a)), original(*a))[1])

    watch("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    watch("replace", lambda *paths: "replace")
    watch("unlink", lambda path: Path(path))
    distopt.save(tmp_path, {"step": torch.tensor(2)})
    monkeypatch.undo()
    (new,), at = shards_in(tmp_path), events.index("replace")
    needed = [path.stat().st_ino for path in (new, tmp_path / "manifest.json", tmp_path)]
    assert events[at - 3 : at] == needed
    assert tmp_path.stat().st_ino in events[at : events.index(old)]
