"""``deepspeed.zero``."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from distopt.deepspeed.advice import advise_in
from distopt.zero import ShardView

__getattr__ = advise_in(__name__)


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """:meth:`distopt.ZeroOptimizer.gathered`, for parameters. Below stage 3 it does nothing.

    Args:
        params: One parameter, or several. Every rank passes the same.
        modifier_rank: The data-parallel rank whose values all take at the end. Without one, an
            edit is kept if the ranks that made it agree.
        fwd_module: Not needed.
        enabled: False does nothing.

    Example:
        >>> import torch, distopt
        >>> model = torch.nn.Linear(2, 1).to(distopt.device())
        >>> optimizer = distopt.ZeroOptimizer(model, None, stage=3)
        >>> with GatheredParameters(model.weight, modifier_rank=0):
        ...     _ = torch.nn.init.ones_(model.weight)
        >>> model.state_dict()["weight"]
        tensor([[1., 1.]])
    """
    if not enabled or params is None:
        yield
        return
    listed = [params] if isinstance(params, Tensor) else list(params)
    with ExitStack() as stack:
        for view, held in ShardView.by_wrapper(listed):
            if view is not None and view.stage == 3:
                stack.enter_context(_gathered(view, held, modifier_rank))
        yield


@contextmanager
def _gathered(view: ShardView, params: list[Tensor], source: int | None) -> Iterator[None]:
    size = view.comm.size
    if source is not None and source not in range(size):
        raise ValueError(f"modifier_rank is {source!r}. Pass 0 to {size - 1}, or None.")
    with view.gathered(params):
        yield
        if source is not None:
            view.comm.check_ranks(f"the end of GatheredParameters(modifier_rank={source})")
            for param in params:
                view.comm.broadcast_tensor(param, source)
