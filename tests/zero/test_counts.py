"""What a warm step asks of the host and of the device, in counts that a CPU can take for a GPU."""

import pytest

from tests.benchmarks import counts
from tests.benchmarks.counts import total
from tests.benchmarks.llama import PEERS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def figures():
    return counts.measure(width=counts.NARROW)


@pytest.mark.parametrize("stage", PEERS)
def test_kernels_are_at_most_twice_fsdp2s(figures, stage):
    ours, theirs = figures[stage], figures[PEERS[stage]]
    assert 0 < total(ours, "kernels") <= 2 * total(theirs, "kernels"), ours["kernels"]


@pytest.mark.parametrize(("stage", "limit"), [("stage2", 24), ("stage3", 28)])
def test_bytes_moved_a_parameter(figures, stage, limit):
    # To a tenth: step counts and padding are bytes too.
    assert 0 < round(total(figures[stage], "bytes"), 1) <= limit, figures[stage]["bytes"]


@pytest.mark.parametrize(("stage", "share"), [("stage2", 0.25), ("stage3", 0.5)])
def test_python_calls_are_a_share_of_fsdp2s(figures, stage, share):
    assert 0 < total(figures[stage], "calls") <= share * total(figures[PEERS[stage]], "calls")


@pytest.mark.parametrize(("stage", "limit"), [("stage2", 3), ("stage3", 5)])
def test_handshakes(figures, stage, limit):
    assert 0 < total(figures[stage], "handshakes") <= limit


@pytest.mark.parametrize("stage", PEERS)
def test_no_kernel_is_launched_for_a_single_parameter(figures, stage):
    ours, biased = figures[stage]["short"], figures[stage]["biased"]
    assert biased["tensors"] > 1.5 * ours["tensors"]
    assert biased["buckets"] == ours["buckets"]
    assert biased["kernels"] == ours["kernels"]


@pytest.mark.parametrize("stage", PEERS)
def test_the_host_never_waits_for_the_device(figures, stage):
    assert figures[stage]["waits"] == {}
