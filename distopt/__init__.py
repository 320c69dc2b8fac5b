"""Distributed optimizers for PyTorch."""

from distopt import hooks
from distopt.checkpoint import export, load, save
from distopt.comm.sparse import all_reduce_sparse
from distopt.comm.transport import Traffic
from distopt.comm.world import device, init, rank, world_size
from distopt.launcher.failure import WorkerError
from distopt.launcher.launching import launch
from distopt.launcher.reporting import report
from distopt.local_sgd.averagers import HierarchicalModelAverager, PeriodicModelAverager
from distopt.local_sgd.diloco import DiLoCoAverager
from distopt.local_sgd.optimizer import PostLocalSGDOptimizer
from distopt.local_sgd.setup import post_local_sgd
from distopt.optim.adam import Adam, AdamW
from distopt.optim.lamb import Lamb
from distopt.optim.sgd import SGD
from distopt.precision.scalers import DynamicLossScaler, LossScaler
from distopt.rpc.optimizer import DistributedOptimizer
from distopt.rpc.parameters import remote_parameters
from distopt.zero.estimate import estimate_memory
from distopt.zero.memory import Memory
from distopt.zero.optimizer import ZeroOptimizer
from distopt.zero.redundancy.optimizer import ZeroRedundancyOptimizer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "DiLoCoAverager",
    "DistributedOptimizer",
    "DynamicLossScaler",
    "HierarchicalModelAverager",
    "Lamb",
    "LossScaler",
    "Memory",
    "PeriodicModelAverager",
    "PostLocalSGDOptimizer",
    "Traffic",
    "WorkerError",
    "ZeroOptimizer",
    "ZeroRedundancyOptimizer",
    "all_reduce_sparse",
    "device",
    "estimate_memory",
    "export",
    "hooks",
    "init",
    "launch",
    "load",
    "post_local_sgd",
    "rank",
    "remote_parameters",
    "report",
    "save",
    "world_size",
]
