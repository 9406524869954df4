"""The real and fake kernels of an op.

Checks, strides and the choice of kernel depend on a call's metadata alone. They are worked out once
and kept as a plan, so that a repeated call only allocates and launches.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from fused_act.backends import devices, select
from fused_act.backends.problems import PointwiseProblem, Role, Runner, Tensors
from fused_act.formula import cache
from fused_act.formula.variants import Math, Variant
from fused_act.internals import pytorch
from fused_act.ops.pointwise.calls import Arguments, Call, check_strided, sum_like
from fused_act.ops.pointwise.signature import Signature

_Plan = Callable[[Arguments], list[torch.Tensor]]
_Describe = Callable[[Signature, Arguments, Mapping[str, Any]], Call]

_AnyPlan = TypeVar("_AnyPlan")

MAX_PLANS = 4096

_redefinitions = 0


class Plans(dict[tuple[Any, ...], _AnyPlan]):
    def add(self, key: tuple[Any, ...], plan: _AnyPlan) -> _AnyPlan:
        if len(self) >= MAX_PLANS:
            self.clear()
        self[key] = plan
        return plan


def plan_key(arguments: Arguments, options: Mapping[str, Any]) -> tuple[Any, ...]:
    return (
        *[
            t
            if t is None
            else (
                t.shape,
                t.stride(),
                t.dtype,
                t.device,
                type(t) not in (torch.Tensor, torch.nn.Parameter) or t.data_ptr() % 16,
            )
            for t in arguments
        ],
        *options_key(options),
    )


def options_key(options: Mapping[str, Any]) -> Iterable[Any]:
    """0.0 and −0.0 are equal, but a formula can tell them apart."""
    has_zero = 0 in options.values() or 0 in (options.get("scalars") or ())
    return [repr(options)] if has_zero else options.items()


class Executor:
    """Runs one direction of an op, below autograd."""

    def __init__(self, signature: Signature, describe: _Describe) -> None:
        self._describe = describe
        self.reset(signature)

    def reset(self, signature: Signature) -> None:
        self.signature = signature
        self._plans = Plans[_Plan]()

    def describe(self, arguments: Arguments, options: Mapping[str, Any]) -> Call:
        return self._describe(self.signature, arguments, options)

    def run(self, arguments: Arguments, options: Mapping[str, Any]) -> list[torch.Tensor]:
        """For strided tensors, and hashable options that name a back end."""
        key = plan_key(arguments, options)
        plan = self._plans.get(key)
        if plan is None:
            call = self.describe(arguments, options)
            plan = self._plans.add(key, _make_plan(call, arguments, options["backend"]))
        return plan(arguments)

    def kernel(self, arguments: Arguments, options: dict[str, Any]) -> list[torch.Tensor]:
        check_strided(self.signature.formula.name, *arguments)
        return self.run(arguments, settle(options))

    def fake(self, arguments: Arguments, options: dict[str, Any]) -> list[torch.Tensor]:
        call = self.describe(arguments, settle_and_guard(options))
        note_traced(call.problem, options["backend"])
        return call.allocate()


def settle(options: dict[str, Any]) -> dict[str, Any]:
    """Makes the dispatcher's keyword arguments what ``Executor.run`` takes, in place."""
    if options.get("backend") is None:
        options["backend"] = select.ambient_backend()
    for name in ("output_mask", "scalars"):
        if options.get(name) is not None:
            options[name] = tuple(options[name])
    return options


def settle_and_guard(options: dict[str, Any]) -> dict[str, Any]:
    """For a call that may be traced. Dynamo does not see what torch.ops reads, so it is told."""
    if options.get("backend") is None:
        pytorch.guard_on(select.ambient_backend)
    return settle(options)


def note_traced(problem: PointwiseProblem, backend: str) -> None:
    """A fake kernel's duties besides its outputs."""
    if backend != "auto":
        select.check_request(backend, problem)
    if not problem.math.variant.formula.built_in:
        pytorch.guard_on(redefinitions)
    _key_compile_caches(problem.math.variant)


def note_redefinition() -> None:
    global _redefinitions
    _redefinitions += 1
    if not pytorch.GUARDS.active:
        torch.compiler.reset()


def redefinitions() -> int:
    """A compiled graph may hold the math of a user's op, and guards on this."""
    return _redefinitions


def _key_compile_caches(variant: Variant) -> None:
    """A compiled graph holds the back end, what the op saves, and in places defaults and math."""
    pytorch.key_compile_caches(
        "fused_act", lambda: cache.digest(cache.source_digest(), select.ambient_backend())
    )
    formula = variant.formula
    if not formula.built_in:
        maths = Math(variant), Math(variant, output_mask=())
        pytorch.key_compile_caches(
            f"fused_act_user.{formula.name}{variant.flags}",
            lambda: cache.digest(
                formula.saves_output,
                [(p.name, p.kind, p.default) for p in formula.parameters],
                [math.steps for math in maths],
            ),
        )


def _make_plan(call: Call, example: Arguments, backend: str) -> _Plan:
    outputs = call.allocate()
    layouts = [(tuple(t.shape), t.stride(), t.dtype, t.device) for t in outputs]
    run = _prepare(call, outputs, backend)
    given = [index for index, tensor in enumerate(example) if tensor is not None]
    positions = [given[position] for position in call.positions]
    empty_strided = torch.empty_strided

    def plan(arguments: Any) -> list[torch.Tensor]:
        inputs = [arguments[position] for position in positions]
        outputs = [
            empty_strided(s, t, dtype=dtype, device=device) for s, t, dtype, device in layouts
        ]
        run(inputs, outputs)
        return outputs

    return plan


def _prepare(call: Call, outputs: Tensors, backend: str) -> Runner:
    """Sees to what the back end cannot: inputs on another device, and gradients to be summed."""
    problem = call.problem
    if not outputs:
        return lambda inputs, outputs: None
    kernel, roles = select.choose(backend, problem), problem.output_roles
    run: Runner = kernel.prepare()
    staged = call.summed(outputs)
    if kernel.sums_gradients:
        staged = [summed and not role.one_per for summed, role in zip(staged, roles)]
    if call.on_one_device and not any(staged):
        return run

    packed_shape = call.inputs[0].shape

    def target(output: torch.Tensor, role: Role, full_size: bool) -> torch.Tensor:
        if not full_size:
            here = output.device == problem.device
            return output if here else torch.empty_like(output, device=problem.device)
        shape = packed_shape if role.packed else problem.shape
        return torch.empty(shape, dtype=problem.arithmetic_dtype, device=problem.device)

    def run_staged(inputs: Tensors, outputs: Tensors) -> None:
        # A gradient is summed before it is rounded.
        targets = list(map(target, outputs, roles, staged))
        run([devices.moved(tensor, problem.device) for tensor in inputs], targets)
        for output, result, role, full_size in zip(outputs, targets, roles, staged):
            if result is not output:  # waits only for the gradient of a CPU scalar, as PyTorch does
                output.copy_(sum_like(result, output, role) if full_size else result)

    return run_staged
