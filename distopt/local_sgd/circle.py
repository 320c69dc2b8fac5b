"""The ranks that average together: how they check that they can, and how they take a mean."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.comm.agreement import Agreement, Topic
from distopt.comm.choice import TRANSPORTS, choose_transport
from distopt.comm.handles import Handle
from distopt.comm.peers import connect
from distopt.comm.subgroups import split_group
from distopt.comm.transport import Transport
from distopt.local_sgd.holdings import Holding, Place, find_holdings
from distopt.local_sgd.packing import cut, fill_buckets, pack, unpack

PHASE = "the averaging of weights"
_ADVICE = "Every rank must step equally often, also one that is out of data."
_STEPS = Topic(
    "how many steps they have taken",
    "Step equally often on every rank, and load the optimizer's state on all of them.",
)
_TENSORS = Topic(
    "what they average",
    "Give every rank the same model, freeze the same parameters, and wrap it in the same way.",
)


class Circle:
    """One process group of an averager. Every method but ``transports`` is collective."""

    def __init__(self, group: "dist.ProcessGroup | None", doing: str) -> None:
        self.group = group
        self.agreement = Agreement(connect(group, doing), advice=_ADVICE)
        self.rank, self.size = self.agreement.peers.rank, self.agreement.peers.size
        self._transports: dict[torch.device, Transport] = {}
        self._by_shard: dict[tuple[int, ...], Circle] = {}

    def meet(
        self, step: int, params: Sequence[Tensor], buffers: Sequence[Tensor] = ()
    ) -> list[tuple[Holding, "Circle"]]:
        """This rank's holdings of ``params``, each with the ranks that hold the same part."""
        holdings = find_holdings(params)
        with self.agreement.checking(PHASE) as same:
            for holding in holdings:
                holding.open(PHASE)
            described = [each.describe(param) for each in holdings for param in each.params]
            same[_STEPS] = {"the step": step}
            same[_TENSORS] = {
                "the number of trained parameters": len(described),
                **{f"parameter {i}": text for i, text in enumerate(described)},
                **{f"buffer {i}": (tuple(b.shape), b.dtype) for i, b in enumerate(buffers)},
            }
        by_rank = self.agreement.reach(PHASE, share=[holding.place() for holding in holdings])
        return [
            (holding, self._same_shard([places[i] for places in by_rank]))
            for i, holding in enumerate(holdings)
        ]

    def average(
        self, tensors: Iterable[Tensor], capacity: int, dtype: torch.dtype | None = None
    ) -> None:
        """Replace each tensor with its mean. One bucket travels while the next is packed."""
        if self.size == 1:
            return
        pieces = [piece for tensor in tensors for piece in cut(tensor, capacity)]
        travelling = Handle()
        for bucket in fill_buckets(pieces, capacity):
            previous, travelling = travelling, self._start_mean([pieces[i] for i in bucket], dtype)
            previous.wait()
        travelling.wait()

    def transport(self, device: torch.device) -> Transport:
        if device not in self._transports:
            kind = TRANSPORTS[choose_transport(self.group, [device])]
            self._transports[device] = kind(self.agreement.peers, self.group)
        return self._transports[device]

    def transports(self) -> Iterator[Transport]:
        yield from self._transports.values()
        for circle in self._by_shard.values():
            yield from circle.transports()

    def _start_mean(self, pieces: list[Tensor], dtype: torch.dtype | None) -> Handle:
        table = pack(pieces, self.size, dtype).div_(self.size)
        sum_up = self.transport(table.device).all_reduce(table.view(-1), cargo="weights")
        return sum_up.then(lambda: unpack(table, pieces))

    def _same_shard(self, places: list[Place]) -> "Circle":
        shards = tuple(place.shard for place in places)
        if len({frozenset(p.team for p in places if p.shard == each) for each in shards}) > 1:
            raise ValueError(
                "The averager's group holds different shards of different ZeRO subgroups. Give "
                "it whole subgroups, or the ranks that have the same rank in their subgroup."
            )
        if len(set(shards)) == 1:
            return self
        if shards not in self._by_shard:
            self._by_shard[shards] = Circle(
                split_group(self.group, shards[self.rank], PHASE), PHASE
            )
        return self._by_shard[shards]
