"""Ranks that don't do or see the same all raise, and none hangs."""

import threading

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import distopt
from distopt.checkpoint import saving
from tests.checkpoint.support import Run, assert_identical, barrier, shards_in, shared_folder
from tests.ranks import Cases, environment

pytestmark = pytest.mark.slow
case = Cases(world_size=2)


def call_on_rank_0_only(call, folder):
    run = Run(3)
    calls = {
        "save": lambda: distopt.save(folder, run.things),
        "load": lambda: distopt.load(folder, run.things),
        "state_dict": run.optimizer.state_dict,
        "gathered": run.optimizer.gathered().__enter__,
    }
    if distopt.rank() == 0:
        with (
            environment(DISTOPT_TIMEOUT=0.4),
            pytest.warns(RuntimeWarning, match=f"0.2 seconds for rank 1 at .*{call}.*every rank"),
            pytest.raises(RuntimeError, match=f"0.4 seconds for rank 1 at .*{call}.*every rank"),
        ):
            calls[call]()
    barrier()


@pytest.mark.parametrize("call", ["save", "load", "state_dict", "gathered"])
def test_a_call_on_one_rank_warns_and_then_raises(call, tmp_path):
    distopt.launch(call_on_rank_0_only, call, tmp_path, world_size=2)
    assert not list(tmp_path.iterdir())


@case()
def test_a_save_on_one_rank_while_the_other_steps_raises_at_once():
    run = Run(1).train([0])
    with shared_folder() as folder:
        with pytest.raises(RuntimeError, match=r"save\(\) on rank 0; step\(\) on rank 1"):
            distopt.save(folder, run.things) if distopt.rank() == 0 else run.optimizer.step()
        distopt.save(folder, Run(1).train([0]).things)


@case()
def test_ranks_with_folders_of_their_own_publish_nothing():
    run = Run(1).train([0])
    with shared_folder() as root:
        folder = root / f"disk of rank {distopt.rank()}"
        distopt.save(folder, {"step": distopt.rank()}, collective=False)
        with environment(DISTOPT_TIMEOUT=8), pytest.raises(RuntimeError, match="all hosts share"):
            distopt.save(folder, run.things)
        assert len(shards_in(folder)) == 1
        assert distopt.load(folder, {}, collective=False) == {"step": distopt.rank()}
        with pytest.raises(RuntimeError, match="don't see the same checkpoint"):
            distopt.load(folder, {})
        # Or some ranks would start afresh while the others resume.
        with pytest.raises(RuntimeError, match="don't see the same checkpoint"):
            distopt.load(root / "empty" if distopt.rank() else folder, {})
        with pytest.raises(FileNotFoundError):
            distopt.load(root / "empty", {})


@case()
def test_a_shard_that_shows_late_is_waited_for():
    def write_unseen(path, pieces):
        result = write(path, pieces)
        hidden = path.rename(path.with_suffix(".unseen"))
        threading.Timer(0.3, hidden.rename, [path]).start()
        return result

    first, second, write = Run(1).train([0]), Run(3, seed=1), saving.write_shard
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        if distopt.rank() == 1:
            patch.setattr(saving, "write_shard", write_unseen)
        distopt.save(folder, first.things)
        distopt.load(folder, second.things)
    assert_identical(second.state(), first.state())


@case(damage=["missing", "short", "flipped"], stage=[1, 3])
def test_damage_that_one_rank_meets_raises_on_all_and_changes_nothing(damage, stage):
    run = Run(stage, seed=1).train([5])
    before = run.state()
    with shared_folder() as folder:
        distopt.save(folder, Run(stage).train([0]).things)
        shard = shards_in(folder)[1]
        barrier()
        if distopt.rank() == 0:
            data = shard.read_bytes()
            shard.unlink()
            if damage != "missing":
                shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1] * (damage == "flipped")))
        with pytest.raises(ValueError, match=shard.name):
            distopt.load(folder, run.things)
    assert_identical(run.state(), before)


@case()
def test_bad_input_on_one_rank_raises_on_all():
    rank, run = distopt.rank(), Run(3)
    wide = torch.nn.Linear(2, 2, bias=rank == 0)
    with shared_folder() as folder:
        for things, kind, message in [
            ({"note": object() if rank else 1}, TypeError, r"things\['note'\] is a object"),
            ({f"seed {rank}": 1}, RuntimeError, "seed 0 is value on rank 0; missing on rank 1"),
            ({"model": wide}, RuntimeError, "differ in the make-up .* model/parameters/bias"),
            ([run.model] if rank else {}, TypeError, "things is a list"),
        ]:
            with pytest.raises(kind, match=message):
                distopt.save(folder / "run", things)
        with pytest.raises(TypeError, match="path is None"):
            distopt.save(None if rank else folder, {})
        assert not list(folder.iterdir())


@case()
def test_fsdp_is_refused():
    model, device = torch.nn.Linear(4, 4).to(distopt.device()), distopt.device()
    with shared_folder() as folder:
        distopt.save(folder, {"model": model})
        fully_shard(model, mesh=torch.distributed.init_device_mesh(device.type, (2,)))
        for call, kind in [(distopt.save, TypeError), (distopt.load, ValueError)]:
            with pytest.raises(kind, match="is a DTensor"):
                call(folder, {"model": model})


@case()
def test_shards_need_every_rank_and_the_wrapper():
    run = Run(3)
    with shared_folder() as folder:
        for call in (distopt.save, distopt.load):
            for name, thing in run.things.items():
                with pytest.raises(ValueError, match="without collective=False"):
                    call(folder, {name: thing}, collective=False)
            with run.optimizer.gathered(), pytest.raises(RuntimeError, match="after the block"):
                call(folder, run.things)
            with pytest.raises(TypeError, match="Pass each wrapper itself"):
                call(folder, {"optimizer": run.optimizer._optimizers[0]})
