"""``init`` in the ranks of ``mp.spawn``, which open their own group. The GPUs are mocked."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import distopt
from distopt.comm import devices, world

pytestmark = pytest.mark.slow

RANKS, GPUS = 3, 4
ONE_SLURM_TASK = {
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NTASKS": "1",
    "SLURM_STEP_ID": "0",
}
BY_HAND = {"RANK": "{rank}", "WORLD_SIZE": str(RANKS)}

#: What each rank does before ``init``, and then the ranks' GPUs and local ranks.
CASES = {
    "nothing": ({}, [0, 1, 2], [0, 1, 2]),
    "set_device": ({"set_device": [3, 2, 1]}, [3, 2, 1], [0, 1, 2]),
    "set_device, with GPU 0 last": ({"set_device": [2, 1, 0]}, [2, 1, 0], [0, 1, 2]),
    "set_device, all on GPU 0": ({"set_device": [0, 0, 0]}, [0, 0, 0], [0, 1, 2]),
    "tensors on GPU 0 and its own": ({"used": [[0], [0, 1], [0, 2]]}, [0, 1, 2], [0, 1, 2]),
    "device_id": ({"bound": [1, 0, 3]}, [1, 0, 3], [0, 1, 2]),
    "device=": ({"set_device": [3, 2, 1], "device": "cuda:0"}, [0, 0, 0], [0, 1, 2]),
    "fewer GPUs than ranks": ({"gpus": 2}, [0, 1, 0], [0, 1, 2]),
    "NCCL on two hosts": ({"gpus": 2, "backend": "nccl"}, [0, 1, 0], [0, 1, 0]),
    "LOCAL_RANK": ({"variables": {"LOCAL_RANK": "{reverse}"}}, [2, 1, 0], [2, 1, 0]),
    "torchrun, after a stray tensor on GPU 0": (
        {"variables": BY_HAND | {"LOCAL_RANK": "{rank}"}, "used": [[0]] * RANKS},
        [0, 1, 2],
        [0, 1, 2],
    ),
    "torchrun and set_device": (
        {"variables": BY_HAND | {"LOCAL_RANK": "{rank}"}, "set_device": [1, 2, 3]},
        [1, 2, 3],
        [0, 1, 2],
    ),
    "spawned by a task of Slurm": ({"variables": ONE_SLURM_TASK}, [0, 1, 2], [0, 1, 2]),
    "the same, with RANK": ({"variables": ONE_SLURM_TASK | BY_HAND}, [0, 1, 2], [0, 1, 2]),
    "spawned by a rank of torchrun": (
        {"variables": {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}},
        [0, 1, 2],
        [0, 1, 2],
    ),
}


def init_after(
    rank, patch, gpus=GPUS, backend="gloo", device="auto", variables=None, **before_by_rank
):
    before = {name: values[rank] for name, values in before_by_rank.items()}
    current, contexts = [0], set(before.get("used", ()))

    def set_device(chosen):
        current[0] = chosen if isinstance(chosen, int) else chosen.index
        contexts.add(current[0])

    patch.setattr(world, "_device", None)
    patch.setattr(devices, "survey_gpus", lambda: devices.Gpus(gpus))
    patch.setattr(dist, "get_backend", lambda: backend)
    patch.setattr(torch.cuda, "device_count", lambda: gpus)
    patch.setattr(torch.cuda, "current_device", lambda: current[0])
    patch.setattr(torch.cuda, "set_device", set_device)
    patch.setattr(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, raising=False)
    for name, value in (variables or {}).items():
        os.environ[name] = value.format(rank=rank, reverse=RANKS - 1 - rank)
    if "set_device" in before:
        torch.cuda.set_device(before["set_device"])
    if "bound" in before:
        bound = torch.device("cuda", before["bound"])
        patch.setattr(dist.ProcessGroup, "bound_device_id", bound)

    distopt.init(device=device)
    local_ranks = [int(os.environ["LOCAL_RANK"]), distopt.deepspeed.comm.get_local_rank()]
    return [str(distopt.device()), current[0], *local_ranks]


def try_every_case(rank, folder):
    world.keep_on_loopback()
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=RANKS)
    found = {}
    for name, (setup, _, _) in CASES.items():
        with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, clear=True):
            found[name] = init_after(rank, patch, **setup)
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawned")
    mp.spawn(try_every_case, (folder,), nprocs=RANKS)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", CASES)
def test_each_ranks_gpu_and_local_rank(found, name):
    _, gpus, local_ranks = CASES[name]
    assert [each[name] for each in found] == [
        [f"cuda:{gpu}", gpu, local, local] for gpu, local in zip(gpus, local_ranks, strict=True)
    ]
