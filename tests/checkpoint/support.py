"""Runs to save and to load, and ways to see all of their state."""

import contextlib
import copy
import json
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

import distopt
from tests.zero.support import SMALL_BUCKETS, Net, adamw, assert_close, batch


def muon_and_adamw(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if p.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest, lr=0.01)]


OPTIMIZERS = {
    "adamw": adamw,
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), lr=0.01),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr=0.01),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "lamb": lambda model: distopt.Lamb(model.parameters(), lr=0.01),
    "muon": muon_and_adamw,
}


class Table(torch.nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).square().mean()


class Run:
    """A model and its optimizer: under ZeroOptimizer, or plain if ``stage`` is None."""

    def __init__(self, stage=None, optimizer=adamw, *, seed=0, build=Net, **options):
        torch.manual_seed(seed)
        self.model = build().to(distopt.device())
        self.optimizer = optimizer(self.model)
        if stage is not None:
            options = {"bucket_mb": SMALL_BUCKETS, **options}
            self.optimizer = distopt.ZeroOptimizer(
                self.model, self.optimizer, stage=stage, **options
            )

    @property
    def things(self):
        return {"model": self.model, "optimizer": self.optimizer}

    @property
    def members(self):
        return self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]

    def train(self, steps, rank=None):
        for step in steps:
            loss = self.model(batch(step, distopt.rank() if rank is None else rank))
            getattr(self.optimizer, "backward", torch.Tensor.backward)(loss)
            for optimizer in self.members:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def state(self):
        """Everything, by way of the objects' own state dicts, with masters for weights."""
        model = getattr(self.model, "module", self.model)
        weights = dict(model.state_dict())
        names = {id(param): name for name, param in model.named_parameters()}
        found = {"weights": weights, "state": {}, "rates": []}
        for optimizer in self.members:
            if isinstance(optimizer, distopt.ZeroRedundancyOptimizer):
                for rank in range(optimizer.world_size):
                    optimizer.consolidate_state_dict(to=rank)
            saved = optimizer.state_dict()
            params = [param for group in optimizer.param_groups for param in group["params"]]
            found["state"] |= {names[id(params[n])]: each for n, each in saved["state"].items()}
            found["rates"] += [group["lr"] for group in saved["param_groups"]]
            masters = {id(params[n]): each for n, each in saved.get("masters", {}).items()}
            for name, param in model.named_parameters(remove_duplicate=False):
                weights[name] = masters.get(id(param), weights[name])
            if "loss_scaler" in saved:
                found["loss_scaler"] = saved["loss_scaler"]
        return copy.deepcopy(found)


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def shared_folder():
    """A new folder, the same on every rank."""
    made = [tempfile.mkdtemp() if distopt.rank() == 0 else None]
    dist.broadcast_object_list(made, device=torch.device("cpu"))
    try:
        yield Path(made[0])
        barrier()
    finally:
        if distopt.rank() == 0:
            shutil.rmtree(made[0])


def barrier():
    dist.all_reduce(torch.zeros(1, device="cpu"))


def shards_in(folder):
    return sorted(Path(folder).glob("shard-*.safetensors"))


def manifest_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def rewrite_manifest(folder, change):
    """Edit it, and give it the checksum that the format's page describes."""
    manifest = manifest_of(folder)
    del manifest["crc32"]
    change(manifest)
    text = json.dumps(manifest, separators=(",", ":"))
    manifest["crc32"] = f"{zlib.crc32(text.encode()):08x}"
    (Path(folder) / "manifest.json").write_text(json.dumps(manifest))
