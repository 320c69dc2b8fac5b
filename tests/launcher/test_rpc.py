"""``launch(rpc=True)``: how the workers start, serve, fail and end."""

import ctypes
import ipaddress
import os
import signal
import tempfile
import time

import psutil
import pytest
import torch
from torch.distributed import autograd, rpc

import distopt
from distopt.launcher.serving import device_maps
from tests.launcher.support import PATIENCE, assert_all_end, run_python


def failure_of(fn, *args, timeout=PATIENCE, world_size=3):
    with pytest.raises(distopt.WorkerError) as caught:
        distopt.launch(fn, *args, world_size=world_size, rpc=True, timeout=timeout)
    return caught.value


@pytest.mark.parametrize("world_size", [1, 3])
def test_workers_have_names_a_process_group_and_their_own_gpus(world_size):
    def greet():
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        following = f"worker{(distopt.rank() + 1) % world_size}"
        arrived_on = rpc.rpc_sync(following, getattr, (total.to(distopt.device()), "device"))
        assert arrived_on == rpc.rpc_sync(following, distopt.device)
        return rpc.get_worker_info().name, rpc.rpc_sync(following, distopt.rank), total.item()

    expected = [(f"worker{r}", (r + 1) % world_size, world_size) for r in range(world_size)]
    assert distopt.launch(greet, world_size=world_size, rpc=True) == expected


def test_without_the_option_rpc_is_not_started():
    assert distopt.launch(lambda: rpc._is_current_rpc_agent_set(), world_size=1) == [False]


def test_device_maps_join_each_pair_of_gpus():
    gpus = [torch.device("cuda", index) for index in (0, 1, 0)]
    assert device_maps(gpus[1], gpus) == {
        "worker0": {gpus[1]: gpus[0]},
        "worker1": {gpus[1]: gpus[1]},
        "worker2": {gpus[1]: gpus[0]},
    }
    assert device_maps(torch.device("cpu"), [torch.device("cpu")] * 2) == {}


@pytest.mark.slow
def test_a_rank_that_has_returned_serves_until_the_last_request_has_ended():
    log = []

    def note(text, delay):
        time.sleep(delay)
        log.append(text)

    def work():
        if distopt.rank() == 1:
            time.sleep(3)  # longer than a plain rank stays after it has returned
            rpc.rpc_sync("worker0", note, ("awaited", 0))
            rpc.rpc_async("worker0", note, ("left running", 0.5))
        return log

    assert distopt.launch(work, world_size=2, rpc=True) == [["awaited", "left running"], []]


def test_a_function_may_shut_rpc_down_itself():
    def work():
        if distopt.rank() == 0:
            rpc.shutdown()
        return distopt.rank()

    assert distopt.launch(work, world_size=2, rpc=True) == [0, 1]


def test_workers_listen_only_on_loopback(monkeypatch, tmp_path):
    def listening():
        rpc.rpc_sync(f"worker{1 - distopt.rank()}", torch.neg, (torch.ones(2**20),))
        sockets = psutil.Process().net_connections("inet")
        return [each.laddr.ip for each in sockets if not each.raddr]

    for name in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    (odd := tmp_path / "a?b#c %20").mkdir()  # as a file:// address, this would be cut short
    monkeypatch.setattr(tempfile, "tempdir", str(odd))
    for addresses in distopt.launch(listening, world_size=2, rpc=True):
        assert len(addresses) > 2  # more than those of the two gloo groups
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_rpc_waits_as_long_as_everything_else(monkeypatch):
    monkeypatch.setenv("DISTOPT_TIMEOUT", "123")
    assert distopt.launch(lambda: rpc.get_rpc_timeout(), world_size=1, rpc=True) == [123]


CELLS = """
import torch, distopt
from torch.distributed import rpc

calls = 0
double = lambda value: 2 * value

class Counter:
    def add(self, amount):
        global calls
        calls += amount
        return calls

@torch.no_grad()
def grad_mode():
    return torch.is_grad_enabled()

@rpc.functions.async_execution
def later(value):
    return rpc.rpc_async("worker0", double, (value,))

def work():
    if distopt.rank() == 0:
        counter = rpc.remote("worker1", Counter)
        return [
            [counter.rpc_sync().add(5) for _ in range(2)],
            calls,
            type(counter.to_here()) is Counter,
            rpc.rpc_sync("worker1", grad_mode),
            rpc.rpc_sync("worker1", later, (21,)),
        ]

print(distopt.launch(work, world_size=2, rpc=True)[0])
"""


@pytest.mark.slow
def test_definitions_that_exist_in_no_file_are_targets_and_the_end_is_quiet():
    finished = run_python("-c", CELLS)
    assert finished.stdout == "[[5, 10], 0, True, False, 42]\n"
    assert finished.stderr == ""


def test_a_target_that_only_one_rank_has_is_refused():
    error = failure_of(lambda: rpc.rpc_sync("worker0", lambda: 1), world_size=1)
    assert "Define it outside the function that launch runs" in str(error).splitlines()[0]


def break_one_rank(how):
    if distopt.rank() == 2:
        os._exit(7) if how == "exits" else int("no number")


class Unlucky:
    """Unpickling it fails on one rank, while the others are already starting RPC."""

    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        return break_one_rank, (self.how,)


@pytest.mark.parametrize("when", ["start-up", "the others serve"])
@pytest.mark.parametrize(
    ("how", "headline"), [("raises", "rank 2 raised ValueError"), ("exits", "rank 2 exited with")]
)
def test_a_rank_that_fails_is_named(when, how, headline):
    call = (id, Unlucky(how)) if when == "start-up" else (break_one_rank, how)
    error = failure_of(*call)
    assert error.rank == 2 and str(error).startswith(headline)


class Doomed(torch.optim.SGD):
    def step(self):
        if distopt.rank() != 2:
            return
        match self.param_groups[0]["fate"]:
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "crashes":
                ctypes.string_at(0)
            case "hangs":
                time.sleep(1000)
            case "raises":
                raise ValueError("no luck")


def step_to(fate, folder):
    (folder / str(os.getpid())).touch()
    torch.distributed.barrier()
    if distopt.rank() == 0:
        rrefs = [rpc.remote(f"worker{rank}", torch.ones, ([2],)) for rank in (1, 2)]
        optimizer = distopt.DistributedOptimizer(Doomed, [{"params": rrefs, "fate": fate}])
        with autograd.context() as context_id:
            optimizer.step(context_id)


@pytest.mark.parametrize(
    ("fate", "rank", "headline", "line"),
    [
        ("killed", 2, "rank 2 was killed by SIGKILL", ""),
        ("crashes", 2, "rank 2 was killed by SIGSEGV", "ctypes.string_at(0)"),
        ("raises", 0, "rank 0 raised ValueError: On worker2: no luck", "raise ValueError"),
        pytest.param(
            "hangs", None, "The launch timed out", "time.sleep(1000)", marks=pytest.mark.slow
        ),
    ],
)
def test_an_owner_that_fails_in_a_step(fate, rank, headline, line, tmp_path):
    error = failure_of(step_to, fate, tmp_path, timeout=6 if fate == "hangs" else PATIENCE)
    assert error.rank == rank and str(error).startswith(headline) and line in str(error)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 3
    assert_all_end([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])


def test_the_headline_has_the_message_of_a_plain_remote_exception():
    error = failure_of(lambda: rpc.rpc_sync("worker0", int, ("x",)), world_size=1)
    assert "On worker0: ValueError(" in str(error).splitlines()[0]


def test_the_option_is_checked_before_any_rank_starts(monkeypatch):
    with pytest.raises(TypeError, match="rpc is 'yes'"):
        distopt.launch(print, rpc="yes")
    monkeypatch.delattr(torch._C, "_rpc_init")
    for call in (
        lambda: distopt.launch(print, rpc=True),
        lambda: distopt.DistributedOptimizer(torch.optim.SGD, []),
        lambda: distopt.remote_parameters(None),
    ):
        with pytest.raises(RuntimeError, match="has no RPC"):
            call()
