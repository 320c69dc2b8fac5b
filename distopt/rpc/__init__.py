"""Optimize parameters that live in other processes, over torch's RPC.

An *owner* holds parameters and steps them. A *driver* holds the ``DistributedOptimizer``. Not every
torch has RPC, so these modules reach it through ``calls.torch_rpc``, and never on import.
"""
