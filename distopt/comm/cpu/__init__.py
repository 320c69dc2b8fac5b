"""What only ranks on the CPU need. On a GPU, NCCL and torch's allocator do these jobs."""

from distopt.comm.cpu.gloo import GlooTransport
from distopt.comm.cpu.heap import HeapTrimmer
from distopt.comm.cpu.pool import Pool
from distopt.comm.cpu.shm import open_shared_memory

__all__ = ["GlooTransport", "HeapTrimmer", "Pool", "open_shared_memory"]
