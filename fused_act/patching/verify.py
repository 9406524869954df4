"""Checks a rewritten forward numerically against the module's own, in case the analysis erred."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.matching import LeftAlone, first_line
from fused_act.patching.capture import Inlines
from fused_act.patching.guards import Path
from fused_act.patching.rules import Untraceable, is_dropout, is_idle_dropout
from fused_act.patching.sandbox import Sandbox
from fused_act.patching.survey import features_of

_LARGEST_TENSOR = 2**20
_LEADING_SIZES = (5, 2), (5,), (3, 5, 2)  # A forward may insist on a number of dimensions.


def probe(shape: Sequence[int], path: Path, spread: float) -> Tensor:
    """Random values that depend only on the path. With a spread of 8 they reach ±1500."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(path).encode()))
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    return uniform.sub_(0.5).mul_(2 * spread).sinh_()


def probe_like(real: Tensor, path: Path) -> Tensor:
    if real.numel() > _LARGEST_TENSOR:
        dtype = torch.float64 if real.is_floating_point() else real.dtype
        return torch.empty(real.shape, dtype=dtype, device="meta")
    values = probe(real.shape, path, 1)
    return values if real.is_floating_point() else values.to(real.dtype)


class _Probes:
    """The sandbox's evaluator that uses random values for tensors and for children's results."""

    tensor_type: type = Tensor

    def __init__(self, inlines: Inlines) -> None:
        self._inlines = inlines
        self.seen: list[tuple[Path, Tensor]] = []
        self._tensors: dict[Path, Tensor] = {}

    def tensor(self, path: Path, real: Tensor) -> Tensor:
        return self._tensors.setdefault(path, probe_like(real, path))

    def child(self, path: Path, real: nn.Module, args: Any, kwargs: Any) -> Tensor:
        x, features = args[0], features_of(real)
        self.seen.append((path, x.clone()))
        return probe((*x.shape[:-1], features[1] if features else x.shape[-1]), path, 8)

    def operate(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def inlines(self, child: nn.Module) -> bool:
        return self._inlines(child)

    def is_stored(self, value: Tensor) -> bool:
        return any(value is tensor for tensor in self._tensors.values())

    def length(self, value: Tensor) -> int:
        return len(value)


class FixedDropout(torch.overrides.TorchFunctionMode):
    """The global generator belongs to the user, and other threads may be drawing from it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not is_dropout(name) or kwargs.get("p") == 0 or is_idle_dropout(name, kwargs):
            return func(*args, **kwargs)
        mask = probe(args[0].shape, (name,), 1) > 0
        return args[0].mul_(mask) if kwargs.get("inplace") or name[-1] == "_" else args[0] * mask


def _observed(
    run: Callable[..., Any], shapes: Sequence[tuple[int, ...]], training: bool, inlines: Inlines
) -> list[Any]:
    """The forward's result, its inputs afterwards, and the input of each child that it calls."""
    inputs = [probe(shape, (str(i),), 8) for i, shape in enumerate(shapes)]
    probes = _Probes(inlines)
    with FixedDropout(), torch.no_grad():
        result = run(Sandbox(probes, training), inputs)
    return [result, inputs, [x for _, x in sorted(probes.seen, key=lambda call: call[0])]]


def check(
    original: Callable[..., Any],
    rewritten: Callable[..., Any],
    module: nn.Module,
    widths: Sequence[Sequence[int]],
    training: bool,
    inlines: Inlines,
    in_float32: bool = False,
) -> None:
    """``widths`` has those of the inputs for each attempt. The first that runs decides.

    A step ``in_float32`` errs by 1e-7 in GELU's tail, which the other input multiplies by 1500.
    """
    rtol, atol = (1e-5, 1e-3) if in_float32 else (1e-6, 1e-6)

    def as_written(sandbox: Sandbox, inputs: list[Tensor]) -> Any:
        return sandbox.run(original, module, *inputs)

    def as_fused(sandbox: Sandbox, inputs: list[Tensor]) -> Any:
        return rewritten(sandbox.proxy(module, ()), *inputs)

    failure = ""
    for leading, attempt in itertools.product(_LEADING_SIZES, widths):
        shapes = [(*leading, width) for width in attempt]
        try:
            expected = _observed(as_written, shapes, training, inlines)
        except Exception as error:  # A forward can raise anything on such input.
            failure = failure or first_line(error)
            continue
        try:
            actual = _observed(as_fused, shapes, training, inlines)
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except Exception:
            raise LeftAlone("its traced forward gives other numbers") from None
        return
    raise Untraceable(f"its forward cannot be checked on made-up input ({failure})")


def input_widths(module: nn.Module, arguments: int) -> list[list[int]]:
    if features := [pair for pair in map(features_of, module.modules()) if pair]:
        own = [pair for pair in map(features_of, module.children()) if pair] or features
        # A second argument is often a residual, which is as wide as the result.
        return [[width, *[own[-1][1]] * (arguments - 1)] for width in dict(own)]
    return [[64] * arguments]
