"""Gives the Hopper GEMM a GemmProblem directly, without an op."""

import functools
import subprocess

import pytest
import torch

from fused_act.backends import cute, devices
from fused_act.backends.cute.gemm import tiles
from fused_act.backends.problems import Operand
from fused_act.backends.program import runner_of

BF16, FP16 = torch.bfloat16, torch.float16
each_tile = pytest.mark.parametrize("tile", tiles.TILES, ids=str)


class NamedTensors:
    """The tensors behind a problem's operands."""

    def __init__(self):
        self.tensors, self._wholes = {}, {}

    def operand(self, tensor, whole=None):
        """``whole`` is the packed tensor of which it is a half."""
        name = str(len(self.tensors))
        self.tensors[name], self._wholes[name] = tensor, tensor if whole is None else whole
        offset = 0 if whole is None else tensor.storage_offset() - whole.storage_offset()
        return Operand(name, offset * tensor.itemsize, tensor.stride(), True, tensor.dtype)

    def doubles(self, *operands):
        return [self.tensors[operand.name].double() for operand in operands]

    def launch(self, problem):
        (candidate,) = cute.candidates(problem)
        run = runner_of(candidate.prepare(), list(self._wholes), problem.pointwise.device)
        run(list(self._wholes.values()))


def pretend_hopper(monkeypatch):
    monkeypatch.setattr(devices, "capability_of", lambda device: 90)
    monkeypatch.setattr(devices, "processors_of", lambda device: 132)


def disassemble_launches(monkeypatch, directory, only=None):
    """From then on, each CuTe kernel that is prepared adds its SASS to the returned list.

    Each takes seconds, so those at other positions than ``only`` add None.
    """
    compilation = pytest.importorskip("fused_act.backends.cute.compilation", reason="needs the DSL")
    from fused_act.backends.cute import dsl

    tools = pytest.importorskip("triton", reason="needs Triton's disassembler").knobs.nvidia
    found = []

    @functools.cache
    def disassemble(kernel, counts):
        if only is not None and len(found) not in only:
            return found.append(None)
        own = directory / str(len(found))
        own.mkdir()
        compilation.compile_kernel(kernel, counts, 90, f"--keep-cubin --dump-dir {own}")
        (cubin,) = own.glob("*.cubin")
        found.append(subprocess.check_output([tools.nvdisasm.path, "-c", cubin], text=True))

    def launcher(kernel, addresses, integers, scalars, device):
        disassemble(kernel, dsl.Counts(addresses, len(integers), len(scalars) + 1))
        return lambda *addresses: None

    monkeypatch.setattr(dsl, "launcher", launcher)
    return found


def sass_of(problem, monkeypatch, directory):
    found = disassemble_launches(monkeypatch, directory)
    (candidate,) = cute.candidates(problem)
    candidate.prepare()
    return found[0]
