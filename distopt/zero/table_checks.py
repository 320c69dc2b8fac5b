"""What is refused for the tables of sparse embeddings."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer, SparseAdam

from distopt.zero.slots import sparse_tables
from distopt.zero.stepping.wrapped import parameters_of


def check_tables(model: nn.Module, optimizers: Sequence[Optimizer], stage: int) -> None:
    tables, names = sparse_tables(model), {id(p): name for name, p in model.named_parameters()}
    for optimizer in optimizers:
        kind = type(optimizer)
        is_known = kind.__module__.startswith(("torch.optim", "distopt."))
        for param in parameters_of(optimizer):
            name, is_table = names[id(param)], id(param) in tables
            if is_table and stage == 3 and (param.requires_grad or kind is SparseAdam):
                raise ValueError(
                    f"{name} is the table of a sparse embedding, and stage 3 would gather all of "
                    "its rows at every forward. Use stage 2, which sends only the rows in use, or "
                    "build the embedding with sparse=False."
                )
            if is_table and not is_known:
                raise TypeError(
                    f"{kind.__name__} can't step {name}, the table of a sparse embedding: it would "
                    "get a dense gradient, and may treat that differently. Give the table to an "
                    "optimizer of torch.optim, or build the embedding with sparse=False."
                )
            if isinstance(optimizer, SparseAdam) and not is_table:
                raise TypeError(
                    f"{kind.__name__} can't step {name}: it takes only the weights of "
                    "nn.Embedding(sparse=True) that no dense layer shares. Give the rest to "
                    "another optimizer, and wrap both: [sparse_adam, adamw]."
                )
