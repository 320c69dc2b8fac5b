"""Start a command once for each rank, with the variables that torchrun would set."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field

PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.2


@dataclass
class Seat:
    """Where one rank runs: the words that go before its command, and its variables."""

    prefix: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


def on_this_host(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return [Seat(variables=variables) for _ in range(ranks)]


def die_with_parent():
    """Even if the parent is killed, and so can't clean up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def run(command, seats):
    """Wait for all ranks. If one fails, end the others, and exit."""
    ranks = []
    try:
        for rank, seat in enumerate(seats):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(seats))}
            variables = {"OMP_NUM_THREADS": "1", **os.environ, **seat.variables, **place}
            words = [*seat.prefix, *command]
            ranks.append(subprocess.Popen(words, env=variables, preexec_fn=die_with_parent))
        while True:
            codes = [process.poll() for process in ranks]
            for rank, code in enumerate(codes):
                if code:
                    sys.exit(f"Rank {rank} ended with status {code}.")
            if None not in codes:
                return
            time.sleep(POLL_SECONDS)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
