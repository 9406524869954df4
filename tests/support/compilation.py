"""Runs a function under torch.compile, and reports which of our ops its graphs call."""

import re

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code

from tests.support.gradients import step


class Recorder:
    """A compiler that records the fused_act calls of each forward and backward graph."""

    def __init__(self):
        self.graphs = []

    def compile(self, function, **options):
        def record(module, example_inputs):
            self.graphs.append([n for n in module.graph.nodes if "fused_act" in str(n.target)])
            return torch._functorch.aot_autograd.make_boxed_func(module.forward)

        backend = aot_autograd(fw_compiler=record)
        return torch.compile(function, backend=backend, fullgraph=True, **options)

    def backends(self):
        return [node.kwargs.get("backend") for graph in self.graphs for node in graph]


def compiled_step(function, inputs, **options):
    """Its results, and for each direction the ops of ours and the number of Inductor's kernels."""
    compiled = torch.compile(function, fullgraph=True, **options)
    results, modules = run_and_get_code(step, compiled, inputs)
    calls = [re.findall(r"= torch\.ops\.fused_act\.(\w+)", code) for code in modules]
    kernels = [len(re.findall(r"= async_compile\.\w+\(", code)) for code in modules]
    return results, calls, kernels
