"""A large tensor is written once if the ranks' copies are equal, and else kept by rank."""

import pytest
import torch

import distopt
from distopt.checkpoint.tensors import BLOCK_BYTES
from tests.checkpoint.support import shards_in, shared_folder
from tests.ranks import Cases

pytestmark = pytest.mark.slow
case = Cases(world_size=3)


@case(place=[None, 0, BLOCK_BYTES // 2, -1])
def test_one_element_that_differs_on_one_rank_is_found_wherever_it_is(place):
    values = torch.arange(float(BLOCK_BYTES), device=distopt.device())
    if place is not None and distopt.rank() == 2:
        values[place] = -1
    with shared_folder() as folder:
        distopt.save(folder, {"values": values})
        assert torch.equal(distopt.load(folder, {})["values"].cpu(), values.cpu())
        sizes = [shard.stat().st_size for shard in shards_in(folder)]
    assert len(sizes) == 3
    assert sum(sizes) // values.nbytes == (1 if place is None else 3)
