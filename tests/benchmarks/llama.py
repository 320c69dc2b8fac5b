"""A Llama in bf16 with torch's fused AdamW: bare, under FSDP2, and under ZeroOptimizer."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import distopt

BARE = "bare"
LABELS = {
    BARE: "bare model",
    "fsdp2-kept": "FSDP2, no resharding",
    "stage2": "stage 2",
    "fsdp2": "FSDP2",
    "stage3": "stage 3",
}
#: Each of our stages, and the FSDP2 that holds the same in memory.
PEERS = {"stage2": "fsdp2-kept", "stage3": "fsdp2"}


def build(shape: dict, device: torch.device) -> torch.nn.Module:
    """``shape`` holds arguments of ``LlamaConfig``."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with device:
        return LlamaForCausalLM(LlamaConfig(**shape, use_cache=False))


def wrap(system: str, model: torch.nn.Module, **options):
    """Returns a function that trains one step on some tokens. ``options`` are ZeroOptimizer's."""
    if system == BARE:
        for param in model.parameters():
            param.data = param.data.bfloat16()
    elif system in PEERS.values():
        _fully_shard(model, reshard=system == "fsdp2")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if system in PEERS:
        stage = int(system.removeprefix("stage"))
        optimizer = distopt.ZeroOptimizer(
            model, optimizer, stage=stage, dtype=torch.bfloat16, **options
        )

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _fully_shard(model, reshard):
    """Its fp32 shards are the masters, and gradients are summed in fp32, as ours are."""
    mesh = dist.init_device_mesh(model.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    # Backward starts with the root's weights, so FSDP2 keeps them by default.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
