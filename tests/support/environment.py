"""Where the tests run: the repository's root, the GPU, and the back ends that can run here."""

import itertools
from pathlib import Path

import pytest
import torch

import fused_act as fa

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()
ON_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
# CuTe has no interpreter, so without a GPU its kernels are only compiled.
KERNEL_BACKENDS = ["triton", *["cute"] * HAS_GPU]


def spread(*factors):
    """Every combination with a GPU. Without one, only enough to have each value of each factor."""
    if HAS_GPU:
        return list(itertools.product(*factors))
    count = max(map(len, factors))
    return [tuple(factor[i % len(factor)] for factor in factors) for i in range(count)]


def skip_without_memory(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def _selected(request):
    if request.param in ("triton", "cute"):
        request.getfixturevalue(f"{request.param}_runs")
    with fa.backend(request.param):
        yield request.param


def backend_fixture(name, *backends):
    return pytest.fixture(_selected, params=backends, name=name)
