"""Which device each rank gets, and which backend joins the ranks.

Only ``survey_gpus``, ``gpu_identity`` and ``gpu_in_use`` look at the machine. The choices are pure
functions.
"""

import functools
import os
import re
import shutil
import socket
import subprocess
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

INSTALL_PAGE = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Gpus:
    """How many GPUs torch can use and, where the machine has others, why it can't use those."""

    usable: int
    problem: str | None = None


def parse_device(device: str | torch.device) -> torch.device | None:
    """Check a ``device=`` argument. ``None`` stands for ``"auto"``."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", str(device)):
        raise ValueError(
            f"device is {device!r}. Use 'auto', 'cpu', 'cuda' (one GPU a rank), or a "
            "single GPU for all ranks, such as 'cuda:1'."
        )
    return None if device == "auto" else torch.device(device)


def available_devices(device: str | torch.device) -> list[torch.device]:
    """The devices that ``device=`` allows on this machine. Ranks take them in turn."""
    wanted = parse_device(device)
    if wanted is not None and wanted.type == "cpu":
        return [wanted]
    return choose_devices(wanted, survey_gpus())


def choose_devices(wanted: torch.device | None, gpus: Gpus) -> list[torch.device]:
    """The GPUs that ``wanted`` names. ``None`` takes every GPU, or else the CPU."""
    every_gpu = [torch.device("cuda", index) for index in range(gpus.usable)]
    if wanted is None:
        if gpus.problem:
            warnings.warn(
                f"Running on the CPU. {gpus.problem} To silence this, pass device='cpu'.",
                stacklevel=4,
            )
        return every_gpu or [torch.device("cpu")]
    if not every_gpu:
        cause = gpus.problem or "torch sees no GPU on this machine."
        raise RuntimeError(f"device is '{wanted}'. {cause} To use the CPU, pass device='auto'.")
    if wanted.index is None:
        return every_gpu
    if wanted not in every_gpu:
        raise ValueError(f"device is '{wanted}', but the last GPU here is '{every_gpu[-1]}'.")
    return [wanted]


def choose_backend(identities: Sequence[str], *, has_nccl: bool) -> str:
    """NCCL beside gloo if each rank has a GPU of its own; else gloo, which takes any tensor."""
    one_each = "cpu" not in identities and len(set(identities)) == len(identities)
    return "cpu:gloo,cuda:nccl" if one_each and has_nccl else "gloo"


def gpu_identity(device: torch.device) -> str:
    """A name that is equal for two ranks only if they share a GPU, or ``"cpu"``.

    The index won't do: under Slurm each rank may see its own GPU as ``cuda:0``.
    """
    if device.type == "cpu":
        return "cpu"
    return f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}"


def gpu_in_use(default: torch.device, *, is_a_guess: bool) -> torch.device:
    """The GPU that this process has chosen already, or else ``default``.

    GPU 0 is also current where nobody chose. It counts only against a guess, and only if it has a
    context, which ``set_device`` opens, while the guess has none.
    """
    current = torch.device("cuda", torch.cuda.current_device())
    if current.index != 0:
        return current
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda _: False)
    return current if is_a_guess and has_context(0) and not has_context(default.index) else default


def survey_gpus() -> Gpus:
    """Ask torch for its GPUs and, if it has none, ask the driver."""
    if not torch.cuda.is_available():
        problem = why_unavailable(
            installed=_count_nvidia_gpus(shutil.which("nvidia-smi")),
            cuda_version=torch.version.cuda,
            visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        return Gpus(0, problem)
    count = torch.cuda.device_count()
    if torch.version.hip:
        return Gpus(count)
    capabilities = [torch.cuda.get_device_capability(index) for index in range(count)]
    problem = why_no_kernels(capabilities, torch.cuda.get_arch_list())
    return Gpus(0 if problem else count, problem)


def why_unavailable(*, installed: int, cuda_version: str | None, visible: str | None) -> str | None:
    """Why torch sees none of the ``installed`` GPUs, unless the user hid them on purpose."""
    if not installed or (visible is not None and visible.strip() in ("", "-1")):
        return None
    found = f"This machine has {installed} NVIDIA GPU{'s' * (installed > 1)}, but"
    if cuda_version is None:
        return f"{found} this torch was built without CUDA. Install a CUDA build: {INSTALL_PAGE}."
    selection = f" Also check CUDA_VISIBLE_DEVICES, which is {visible!r}." if visible else ""
    return (
        f"{found} torch can't start CUDA {cuda_version}, most often because the driver is too "
        "old. Update the driver, or install a torch built for the CUDA version that nvidia-smi "
        f"shows: {INSTALL_PAGE}.{selection}"
    )


def why_no_kernels(capabilities: Sequence[tuple[int, int]], built_for: Sequence[str]) -> str | None:
    """Name a GPU for which a torch built for ``built_for`` (``sm_80``, ...) holds no code."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for))
    for index, capability in enumerate(capabilities):
        # Machine code runs on later GPUs of its own major version, and PTX on all later ones.
        runs = any(
            (int(major), int(minor)) <= capability
            and (kind == "compute" or int(major) == capability[0])
            for kind, major, minor in targets
        )
        if targets and not runs:
            return (
                f"GPU {index} is an sm_{capability[0]}{capability[1]}, but this torch has kernels "
                f"only for {', '.join(built_for)}. Install a build for that GPU ({INSTALL_PAGE}), "
                "or leave it out of CUDA_VISIBLE_DEVICES."
            )
    return None


@functools.cache
def _count_nvidia_gpus(nvidia_smi: str | None) -> int:
    if nvidia_smi is None:
        return 0
    try:
        listing = subprocess.run([nvidia_smi, "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())
