import sys

import pytest
import torch

import distopt

# Triton is only for Linux. There, a missing Triton is an error.
collect_ignore_glob = [] if sys.platform == "linux" else ["optim/*triton*"]


def pytest_addoption(parser, pluginmanager):
    """A GPU machine may lack pytest-timeout, and the strict config would refuse its setting."""
    if not any(map(pluginmanager.has_plugin, ("timeout", "pytest_timeout"))):
        parser.addini("timeout", "needs pytest-timeout")


def pytest_collection_modifyitems(config, items):
    """Without a GPU, the tests that need one are no part of the run."""
    if torch.cuda.is_available():
        return
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
    items[:] = [i for i in items if not i.get_closest_marker("gpu")]


@pytest.fixture(scope="session")
def device():
    """For tests in this process. On a launched rank, ``distopt.device()`` gives the same kind."""
    return distopt.device()
