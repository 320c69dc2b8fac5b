"""Whole jobs, with the real torchrun behind the stand-in ssh."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.cluster.support import hostfile, meeting_here, ssh_calls

pytestmark = pytest.mark.slow

AWKWARD = [
    *("two words", "", "it's", '"quoted"', "$HOME", "$$", "${local_rank}", "(a)", "*", "é\\"),
    *("$(touch made)", "`touch made`", "; touch made", "a\nb", "\udcff", "--", "--log", "--r"),
]
VARIABLE = " ".join(AWKWARD)
TELL = """
import json, os, psutil, sys
sockets = psutil.Process().parent().net_connections("tcp")
os.environ["TORCHRUN_LISTENS"] = " ".join(s.laddr.ip for s in sockets if s.status == "LISTEN")
os.write(1, json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]).encode() + b"\\n")
os.write(2, f"I am rank {os.environ['RANK']}\\n".encode())
"""
# Rank 1 fails once, while rank 0 sleeps and can't notice. The hosts then count different numbers
# of restarts.
RESTART = """
import os, sys, time, torch, distopt
distopt.init(device="cpu")
total = torch.tensor(distopt.rank() + 1)
torch.distributed.all_reduce(total)
start = int(os.path.exists(f"started{distopt.rank()}"))
open(f"started{distopt.rank()}", "w").close()
print(f"start {start}: rank {distopt.rank()} on {os.environ['HOST']} has {total}", flush=True)
torch.distributed.barrier()
if start == 0:
    os._exit(3) if distopt.rank() else time.sleep(1000)
"""


@pytest.fixture
def telling(monkeypatch):
    monkeypatch.setenv("NCCL_AWKWARD", VARIABLE)
    monkeypatch.setenv("NOT_EXPORTED", "1")
    Path(".deepspeed_env").write_text("FROM_FILE=a 'b' $c (d)\n")
    Path("tell $1.py").write_text(TELL)
    return "tell $1.py", *AWKWARD


def environments_by_rank(out, folder):
    """Check that everything arrived unchanged on each rank."""
    environments = []
    for arguments, cwd, environment in map(json.loads, out.splitlines()):
        assert arguments == [f"--local_rank={environment['LOCAL_RANK']}", *AWKWARD]
        assert environment["NCCL_AWKWARD"] == VARIABLE
        assert environment["FROM_FILE"] == "a 'b' $c (d)"
        assert Path(cwd) == folder
        environments.append(environment)
    assert not Path("made").exists()
    return sorted(environments, key=lambda environment: environment["RANK"])


def columns(environments, *names):
    return [tuple(environment.get(name) for name in names) for environment in environments]


def test_on_this_machine(distopt_run, telling, folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    status, out, err = distopt_run(*telling)
    assert status == 0, err
    ranks = environments_by_rank(out, folder)
    assert columns(ranks, "RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "NOT_EXPORTED") == [
        ("0", "2", "0,2", "1"),
        ("1", "2", "0,2", "1"),
    ]
    assert columns(ranks, "TORCHRUN_LISTENS") == [("127.0.0.1",)] * 2
    assert not ssh_calls()


def test_on_two_hosts(distopt_run, telling, folder):
    hosts, meeting = hostfile("zulu slots=3\nalpha slots=1\n"), meeting_here()
    status, out, err = distopt_run(*hosts, *meeting, "--exclude", "zulu:1", *telling)
    assert status == 0, err
    ranks = environments_by_rank(out, folder)
    assert columns(ranks, "RANK", "HOST", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES") == [
        ("0", "zulu", "0", "0,2"),
        ("1", "zulu", "1", "0,2"),
        ("2", "alpha", "0", "0"),
    ]
    shared = columns(ranks, "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NOT_EXPORTED")
    assert set(shared) == {("3", "127.0.0.1", meeting[-1], None)}
    assert {"zulu: I am rank 1", "alpha: I am rank 2"} <= set(err.splitlines())
    assert len(ssh_calls()) == 2
    assert "touch" not in str(ssh_calls())


def test_a_shell_can_run_what_a_dry_run_prints(distopt_run, telling, folder, monkeypatch):
    # Captured output can't hold the byte that is not UTF-8.
    with open("printed.sh", "w") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", file)
        outcome = distopt_run("--dry-run", *hostfile("zulu slots=1"), *meeting_here(), *telling)
    assert outcome.status == 0
    done = subprocess.run(["sh", "printed.sh"], capture_output=True, stdin=subprocess.DEVNULL)
    assert columns(environments_by_rank(done.stdout, folder), "HOST") == [("zulu",)]


def test_one_host_s_failure_restarts_both_in_the_same_order(distopt_run, monkeypatch):
    monkeypatch.setenv("DISTOPT_TIMEOUT", "60")
    Path("train.py").write_text(RESTART)
    hosts = hostfile("zulu slots=1\nalpha slots=1\n")
    status, out, err = distopt_run(*hosts, *meeting_here(), "--max-restarts", 1, "train.py")
    assert status == 0, err
    assert sorted(line for line in out.splitlines() if line.startswith("start")) == [
        "start 0: rank 0 on zulu has 3",
        "start 0: rank 1 on alpha has 3",
        "start 1: rank 0 on zulu has 3",
        "start 1: rank 1 on alpha has 3",
    ]
