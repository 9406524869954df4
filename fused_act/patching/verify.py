"""Checks a rewritten forward numerically against the module's own, in case the analysis erred."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.matching import LeftAlone, first_line
from fused_act.patching.capture import is_activation
from fused_act.patching.guards import Path
from fused_act.patching.rules import is_dropout
from fused_act.patching.sandbox import Sandbox
from fused_act.patching.survey import features_of

_LARGEST_TENSOR = 2**20


def _probe(shape: Sequence[int], path: Path, spread: float) -> Tensor:
    """Random values that depend only on the path. With a spread of 8 they reach ±1500."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(path).encode()))
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    return uniform.sub_(0.5).mul_(2 * spread).sinh_()


class _Probes:
    """The sandbox's evaluator that uses random values for tensors and for children's results."""

    tensor_type: type = Tensor

    def __init__(self) -> None:
        self.seen: list[tuple[Path, Tensor]] = []
        self._tensors: dict[Path, Tensor] = {}

    def tensor(self, path: Path, real: Tensor) -> Tensor:
        if real.numel() > _LARGEST_TENSOR:
            return torch.empty(real.shape, dtype=real.dtype, device="meta")
        probe = _probe(real.shape, path, 1)
        return self._tensors.setdefault(
            path, probe if real.is_floating_point() else probe.to(real.dtype)
        )

    def child(self, path: Path, real: nn.Module, args: Any, kwargs: Any) -> Tensor:
        x, features = args[0], features_of(real)
        self.seen.append((path, x.clone()))
        return _probe((*x.shape[:-1], features[1] if features else x.shape[-1]), path, 8)

    def operate(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def inlines(self, child: nn.Module) -> bool:
        return is_activation(child)


class _FixedDropout(torch.overrides.TorchFunctionMode):
    """The global generator belongs to the user, and other threads may be drawing from it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not is_dropout(name) or kwargs.get("p") == 0:
            return func(*args, **kwargs)
        mask = _probe(args[0].shape, (name,), 1) > 0
        return args[0].mul_(mask) if kwargs.get("inplace") or name[-1] == "_" else args[0] * mask


def _observed(
    run: Callable[..., Any], shapes: Sequence[tuple[int, ...]], training: bool
) -> list[Any]:
    """The forward's result, its inputs afterwards, and the input of each child that it calls."""
    inputs, probes = [_probe(shape, (str(i),), 8) for i, shape in enumerate(shapes)], _Probes()
    with _FixedDropout(), torch.no_grad():
        result = run(Sandbox(probes, training), inputs)
    return [result, inputs, [x for _, x in sorted(probes.seen, key=lambda call: call[0])]]


def check(
    original: Callable[..., Any],
    rewritten: Callable[..., Any],
    module: nn.Module,
    arguments: int,
    training: bool,
) -> None:
    def as_written(sandbox: Sandbox, inputs: list[Tensor]) -> Any:
        return sandbox.run(original, module, *inputs)

    def as_fused(sandbox: Sandbox, inputs: list[Tensor]) -> Any:
        return rewritten(sandbox.proxy(module, ()), *inputs)

    failure = ""
    for widths in _input_widths(module, arguments):
        shapes = [(5, 2, width) for width in widths]
        try:
            expected = _observed(as_written, shapes, training)
        except Exception as error:  # A forward can raise anything on such input.
            failure = first_line(error)
            continue
        try:
            actual = _observed(as_fused, shapes, training)
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
        except Exception:
            raise LeftAlone("its traced forward gives other numbers") from None
        return
    raise LeftAlone(f"its forward cannot be checked on made-up input ({failure})")


def _input_widths(module: nn.Module, arguments: int) -> list[list[int]]:
    if features := [pair for pair in map(features_of, module.modules()) if pair]:
        own = [pair for pair in map(features_of, module.children()) if pair] or features
        # A second argument is often a residual, which is as wide as the result.
        return [[width, *[own[-1][1]] * (arguments - 1)] for width in dict(own)]
    sizes = {
        size for weight in module.parameters() if weight.ndim == 3 for size in weight.shape[1:]
    }
    return [[size] * arguments for size in (*sorted(sizes, reverse=True), 64)]
