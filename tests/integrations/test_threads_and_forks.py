"""First calls beside other threads, after the main one has ended, and across a fork."""

import concurrent.futures
import sys
import threading

import pytest
import torch
from torch import nn

import fused_act as fa

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
IN_CHILD = """
        import multiprocessing, threading, torch, fused_act as fa

        def in_child(function):
            child = multiprocessing.get_context("fork").Process(target=function)
            child.start()
            child.join(60)
            child.kill()
            return child.exitcode
"""


@needs_fork
def test_what_aten_keeps_on_one_thread_wakes_none_on_either_side_of_a_fork(python):
    """OpenMP hangs in a child whose parent has used it."""
    program = """
        torch.set_num_threads(2)
        large = torch.empty(2**20)

        def small_calls():
            for shape in (2, 14336), (32768,), (31, 1025):
                gate, up = torch.randn(shape), torch.randn(shape)
                assert torch.allclose(fa.swiglu(gate, up), torch.nn.functional.silu(gate) * up)
                assert fa.swiglu(gate, torch.randn(shape[::-1]).t()).shape == shape

        small_calls()
        print(in_child(large.zero_))
        large.fill_(1)
        print(in_child(small_calls))
    """
    assert python(IN_CHILD + program, fresh=True).split() == ["0", "0"]


@needs_fork
def test_a_fork_during_another_threads_first_call(python):
    program = """
        import os
        tracing, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        importing = threading.Lock()  # stands for the lock of a module that the trace imports

        @fa.define
        def doubled(x):
            with importing:
                tracing.set()
                forking.wait()
            return 2 * x

        def call():
            assert doubled(torch.ones(2)).tolist() == [2, 2]

        thread = threading.Thread(target=call)
        thread.start()
        tracing.wait()
        print(in_child(call))
        thread.join()
    """
    assert python(IN_CHILD + program) == "0"


def test_a_thread_that_outlives_the_main_one_patches_and_traces(python):
    program = """
        import threading, torch, fused_act as fa

        class Block(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)

            def forward(self, x):
                return self.down(torch.sin(self.up(x)) + 1)

        def work():
            threading.main_thread().join()
            block, x = Block(), torch.randn(3, 4)
            expected = block(x)
            print(len(fa.patch(block).patched), torch.allclose(block(x), expected, atol=1e-6))

        threading.Thread(target=work).start()
    """
    assert python(program) == "1 True"


def test_a_trace_leaves_other_threads_compiled_functions_and_modules_alone(no_compiled_graphs):
    graphs, seen = [], []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def elsewhere():
        torch.compiler.reset()
        result = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)(torch.ones(1))
        seen.append((result.item(), nn.Module.__call__))

    with concurrent.futures.ThreadPoolExecutor(1) as other:

        @fa.define
        def interrupted(x):
            other.submit(elsewhere).result()
            return 3 * x

        assert interrupted(torch.ones(1)).item() == 3
    assert seen == [(2, nn.Module.__call__)]
    assert len(graphs) == 1


def test_first_calls_take_turns():
    inside, counts, barrier = [], [], threading.Barrier(4)

    def formula(x):
        inside.append(x)
        result = x.abs().neg() + 3
        counts.append(len(inside))
        inside.pop()
        return result

    def call(op):
        barrier.wait()
        return op(torch.ones(1)).item()

    ops = [fa.define(formula, name=f"in_turn_{number}") for number in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, ops)) == [2] * 4
    assert set(counts) == {1}
