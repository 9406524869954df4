"""Runs a function after the compiler's pass, and compares it with eager PyTorch."""

import logging
from typing import NamedTuple

import torch
from torch._dynamo.backends.debugging import aot_eager

from fused_act.compiler import fusion_pass
from fused_act.internals import dynamo

# Of an error's norm over the result's. A missing step or a swapped half is of the order of 1.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


class Outcome(NamedTuple):
    calls: list  # the nodes that call our ops
    log: str
    graphs: list

    @property
    def ops(self):
        return [str(node.target).split(".")[1] for node in self.calls]

    @property
    def matmuls(self):
        """Those that remain."""
        nodes = (node for graph in self.graphs for node in graph.nodes if node not in self.calls)
        names = (getattr(node.target, "__name__", str(node.target)) for node in nodes)
        products = "linear", "matmul", "mm", "addmm", "einsum", "inner", "tensordot"
        return sum(name in products for name in names)


class Pass(logging.Handler):
    """A back end that runs the pass, and then AOTAutograd without Inductor."""

    def __init__(self):
        super().__init__()
        self.graphs, self.lines = [], []

    def emit(self, record):
        self.lines.append(record.getMessage())
        print(self.lines[-1])  # for a test that fails

    def __call__(self, module, inputs):
        assert dynamo.GRAPHS.works()  # which looks up the private names that the pass reads
        logger = logging.getLogger("fused_act.compiler")
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        try:
            fusion_pass.fuse(module)
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
        for each in module.modules():
            each.graph.lint()
            self.graphs.append(each.graph)
        return aot_eager(module, inputs)

    @property
    def outcome(self):
        nodes = [node for graph in self.graphs for node in graph.nodes]
        calls = [node for node in nodes if str(node.target).startswith("fused_act")]
        return Outcome(calls, "\n".join(self.lines), self.graphs)


def tensors(*shapes, dtype=torch.float64, device="cpu"):
    """Leaves whose products stay of the order of 1."""
    made = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    scaled = [t if i == 0 or t.ndim < 2 else t / t.shape[-1] ** 0.5 for i, t in enumerate(made)]
    return [t.to(device, dtype).requires_grad_() for t in scaled]


def results(function, inputs):
    """Its outputs, its inputs afterwards, and their gradients."""
    leaves = [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs]
    torch.manual_seed(1)
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    weights = torch.Generator().manual_seed(2)
    terms = [(y * torch.randn(y.shape, generator=weights).to(y.device)).sum() for y in outputs]
    if sum(terms).requires_grad:
        sum(terms).backward()
    return [*outputs, *leaves, *(t.grad for t in leaves)]


def assert_same(actual, expected, tolerance=None):
    assert len(actual) == len(expected)
    for position, (a, b) in enumerate(zip(actual, expected)):
        assert (a is None) == (b is None), position
        if b is not None:
            assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad)
            limit = tolerance or TOLERANCE.get(b.dtype, 0)
            assert (a.double() - b.double()).norm() <= limit * b.double().norm(), position


def compare(function, inputs, tolerance=None, **options):
    torch.compiler.reset()
    backend = Pass()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    assert_same(results(compiled, inputs), results(function, inputs), tolerance)
    return backend.outcome
