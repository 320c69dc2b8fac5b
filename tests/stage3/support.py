"""What the tests of stage 3 share: one launch, a deep model, and ways to watch it."""

import contextlib

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distopt
from distopt.zero.bucket import Bucket
from tests.ranks import Cases
from tests.zero.support import WIDTH, assert_close

case = Cases(2)

IN_SHARDS = r"is in shards.*optimizer\.gathered\(\)"
DIFFERENT_CALLS = r"different calls.*optimizer\.gathered\(\)"
DIFFERENT_WEIGHTS = r"differ in their weights.*optimizer\.gathered\(\)"


class Stack(nn.Module):
    """Wide layers, so that with one row of input the weights dwarf everything else."""

    WIDTH, DEPTH = 128, 12
    LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)

    def __init__(self, layer=nn.Linear):
        super().__init__()
        self.layers = nn.ModuleList(layer(self.WIDTH, self.WIDTH) for _ in range(self.DEPTH))

    def forward(self, x, call=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = x + call(layer, x).tanh()
        return x.square().mean()


def rows(step, rank, width=WIDTH, count=3, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(count, width, generator=generator).to(distopt.device(), dtype)


def train(side, loss=lambda model, x: model(x), steps=range(3)):
    """For models that take ``rows``. Returns nothing, so that it can be a loop for ``compare``."""
    for step in steps:
        side.mean(lambda rank, step=step: loss(side.model, rows(step, rank))).backward()
        side.finish_step()


def whole(model):
    """The names of the parameters that can be read now."""
    return {name for name, param in model.named_parameters() if "in shards" not in repr(param)}


def gathered(side, *modules):
    return side.optimizer.gathered(*modules) if side.is_zero else contextlib.nullcontext()


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


class LiveBytes(TorchDispatchMode):
    """Follows every storage that an operation allocates inside the block, until it is freed."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def now(self):
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        return sum(self._sizes.values())

    def follow(self, tensor):
        storage = tensor.untyped_storage()
        self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.now())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if all(each.alias_info is None for each in func._schema.returns):
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor and not tensor.is_meta:
                    self.follow(tensor)
        return result


@contextlib.contextmanager
def noting_gathers(events):
    """Appends the module of each bucket's first parameter, as the bucket's gather starts."""
    gather = Bucket.all_gather

    def noting(bucket, *arguments):
        events.append("gather " + min(info.name for info in bucket.infos).rpartition(".")[0])
        return gather(bucket, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "all_gather", noting)
        yield
