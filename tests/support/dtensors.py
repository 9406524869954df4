"""What the tests on gloo ranks share."""

import collections
import contextlib
import functools

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tests.support.ranks import mesh

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
# Sums over ranks are in another order, which float64 leaves far below any real fault.
close = functools.partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spread(tensor, placements, on=None):
    """A DTensor with that value. Partial terms differ between ranks, and none is zero."""
    on = on or mesh(2)
    placements = placements if isinstance(placements, tuple) else (placements,)
    for dim in [dim for dim, placement in enumerate(placements) if placement == P]:
        tensor = tensor * (0.25, 0.75)[on.get_local_rank(dim)]
    whole = [R if placement == P else placement for placement in placements]
    shard = distribute_tensor(tensor, on, whole, src_data_rank=None).to_local()
    return DTensor.from_local(shard, on, placements, shape=tensor.shape, stride=tensor.stride())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def collectives():
    """Yields a counter, which afterwards holds how often each kind ran."""
    counts = collections.Counter()
    with CommDebugMode() as mode:
        yield counts
    for op, count in mode.get_comm_counts().items():
        counts[op.__name__.removesuffix("_tensor").removesuffix("_into")] += count
