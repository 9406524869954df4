"""Runs tests on several gloo ranks, which a test file starts once and then shares.

    from tests.support.ranks import on_ranks, pools  # noqa: F401

    @pytest.mark.parametrize("dim", [0, 1])
    @on_ranks(2)
    def test_something(dim):
        x = distribute_tensor(torch.randn(4, 4), mesh(2), [Shard(dim)])

Such a test takes no fixtures, and its parameters must pickle. Every rank starts it with one seed.
"""

import datetime
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

# Only ends a test whose ranks wait for each other.
_PATIENCE = datetime.timedelta(minutes=5)


@functools.cache
def mesh(*shape, names=None):
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


def _serve(rank, size, rendezvous, connection):
    faulthandler.enable()  # or a rank that crashes leaves only a closed pipe
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Or torch 2.14 gives every CPU rank one cached graph, which cuts out one rank's shard.
    torch.compiler.config.cache_key_tag = f"rank {rank} of {size}"
    dist.init_process_group(
        "gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=size, timeout=_PATIENCE
    )
    while True:
        module, name, parameters = connection.recv()
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            torch.manual_seed(0)
            test(**parameters)
        except (Exception, pytest.fail.Exception):
            connection.send(f"On rank {rank}:\n{traceback.format_exc()}")
        else:
            connection.send(None)


class _Pool:
    def __init__(self, size, directory):
        # The ranks are forks of one process, and so torch is imported once for all of them.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo", "pytest"])
        self._connections, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, directory / "rendezvous", theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def run(self, test, parameters):
        waiting = list(self._connections)
        for connection in waiting:
            connection.send((test.__module__, test.__name__, parameters))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE.total_seconds())
            assert ready, "the ranks do not answer"
            for connection in ready:
                waiting.remove(connection)
                if failure := connection.recv():
                    pytest.fail(failure, pytrace=False)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


@pytest.fixture(scope="module")
def pools():
    """The ranks that are running, by their number."""
    running = {}
    yield running
    for pool in running.values():
        pool.close()


def on_ranks(size):
    def decorate(test):
        @functools.wraps(test)
        def run(pools, tmp_path_factory, **parameters):
            if size not in pools:
                pools[size] = _Pool(size, tmp_path_factory.mktemp("ranks"))
            try:
                pools[size].run(test, parameters)
            except BaseException:
                # The other ranks may be inside a collective, and would fail the next test too.
                pools.pop(size).close()
                raise

        names = ["pools", "tmp_path_factory", *inspect.signature(test).parameters]
        keyword = inspect.Parameter.KEYWORD_ONLY
        run.__signature__ = inspect.Signature([inspect.Parameter(n, keyword) for n in names])
        return run

    return decorate
