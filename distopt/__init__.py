"""Distributed optimizers for PyTorch."""

from distopt.checkpoint import export, load, save
from distopt.comm.transport import Traffic
from distopt.comm.world import device, init, rank, world_size
from distopt.launcher.failure import WorkerError
from distopt.launcher.launching import launch
from distopt.launcher.reporting import report
from distopt.optim.adam import Adam, AdamW
from distopt.optim.lamb import Lamb
from distopt.optim.sgd import SGD
from distopt.precision.scalers import DynamicLossScaler, LossScaler
from distopt.zero.estimate import estimate_memory
from distopt.zero.memory import Memory
from distopt.zero.optimizer import ZeroOptimizer
from distopt.zero.redundancy.optimizer import ZeroRedundancyOptimizer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "DynamicLossScaler",
    "Lamb",
    "LossScaler",
    "Memory",
    "Traffic",
    "WorkerError",
    "ZeroOptimizer",
    "ZeroRedundancyOptimizer",
    "device",
    "estimate_memory",
    "export",
    "init",
    "launch",
    "load",
    "rank",
    "report",
    "save",
    "world_size",
]
