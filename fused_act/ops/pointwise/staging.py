"""A pointwise call's plan, with the work around its kernel: moving inputs and summing gradients."""

from typing import Any

import torch

from fused_act.backends import devices, select
from fused_act.backends.problems import Candidate, Role, Runner, Tensors
from fused_act.ops.plans import Arguments, Plan
from fused_act.ops.pointwise.calls import PointwiseCall, sum_like


def make_plan(call: PointwiseCall, example: Arguments, backend: str) -> Plan:
    outputs = call.allocate()
    if not outputs:
        return lambda tensors: []
    layouts = [(tuple(t.shape), t.stride(), t.dtype, t.device) for t in outputs]
    run = _runner(call, outputs, backend)
    given = [index for index, tensor in enumerate(example) if tensor is not None]
    positions = [given[position] for position in call.positions]
    empty_strided = torch.empty_strided

    def plan(tensors: Any) -> list[torch.Tensor]:
        outputs = [
            empty_strided(s, t, dtype=dtype, device=device) for s, t, dtype, device in layouts
        ]
        run([tensors[position] for position in positions], outputs)
        return outputs

    return plan


def kernel_for(call: PointwiseCall, outputs: Tensors, backend: str) -> Candidate:
    wide, summed = call.problem.arithmetic_dtype, call.summed(outputs)
    results = [wide if is_summed else t.dtype for t, is_summed in zip(outputs, summed)]
    return select.kernel_for(backend, call.problem, [*(t.dtype for t in call.inputs), *results])


def staged(call: PointwiseCall, outputs: Tensors, kernel: Candidate) -> list[bool]:
    """Which gradients the kernel writes at full size and unrounded, to be summed afterwards."""
    pairs = zip(call.summed(outputs), call.problem.output_roles)
    return [summed and not (role.one_per and kernel.sums_gradients) for summed, role in pairs]


def _runner(call: PointwiseCall, outputs: Tensors, backend: str) -> Runner:
    problem, roles = call.problem, call.problem.output_roles
    kernel = kernel_for(call, outputs, backend)
    run: Runner = kernel.prepare()
    full_sizes = staged(call, outputs, kernel)
    if call.on_one_device and not any(full_sizes):
        return run

    packed_shape = call.inputs[0].shape

    def target(output: torch.Tensor, role: Role, full_size: bool) -> torch.Tensor:
        if not full_size:
            here = output.device == problem.device
            return output if here else torch.empty_like(output, device=problem.device)
        shape = packed_shape if role.packed else problem.shape
        return torch.empty(shape, dtype=problem.arithmetic_dtype, device=problem.device)

    def run_staged(inputs: Tensors, outputs: Tensors) -> None:
        targets = list(map(target, outputs, roles, full_sizes))
        run([devices.moved(tensor, problem.device) for tensor in inputs], targets)
        for output, result, role, full_size in zip(outputs, targets, roles, full_sizes):
            if result is not output:  # waits only for the gradient of a CPU scalar, as PyTorch does
                output.copy_(sum_like(result, output, role) if full_size else result)

    return run_staged
