"""Checks a rewritten forward numerically against the module's own, in case the analysis erred.

Both run on a replica with made-up tensors, whose leaves give made-up results.
"""

import functools
import itertools
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.internals import nn_modules
from fused_act.matching import LeftAlone, first_line
from fused_act.patching.guards import Path, fetch
from fused_act.patching.rules import Untraceable, is_idle_dropout
from fused_act.patching.survey import features_of
from fused_act.patching.tracing import Forward, required_arguments

_LARGEST_TENSOR = 2**20
_LEADING_SIZES = (5, 2), (5,), (3, 5, 2)  # A forward may insist on a number of dimensions.


def probe(shape: Sequence[int], path: Path, spread: float) -> Tensor:
    """Random values that depend only on the path. With a spread of 8 they reach ±1500."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(path).encode()))
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    return uniform.sub_(0.5).mul_(2 * spread).sinh_()


def replica_of(module: nn.Module, training: bool, floats: torch.dtype = torch.float64) -> nn.Module:
    def made_up(real: Tensor, path: Path) -> Tensor:
        shape = (0,) if nn.parameter.is_lazy(real) else real.shape
        dtype = floats if real.is_floating_point() else real.dtype
        if torch.Size(shape).numel() > _LARGEST_TENSOR:
            return torch.empty(shape, dtype=dtype, device="meta")
        return probe(shape, path, 1).to(dtype)

    return nn_modules.replica(module, training, made_up)


class FixedDropout(torch.overrides.TorchFunctionMode):
    """The global generator belongs to the user, and other threads may be drawing from it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" not in name or is_idle_dropout(kwargs):
            return func(*args, **kwargs)
        mask = probe(args[0].shape, (name,), 1) > 0
        return args[0].mul_(mask) if kwargs.get("inplace") or name[-1] == "_" else args[0] * mask


def check(
    module: nn.Module,
    training: bool,
    leaves: Collection[Path],
    forwards: tuple[Forward, Forward],
    widths: Sequence[Sequence[int]],
    in_float32: bool,
) -> None:
    """``widths`` has those of the inputs for each attempt. The first that runs decides.

    A step ``in_float32`` errs by 1e-7 in GELU's tail, which the other input multiplies by 1500.
    """
    rtol, atol = (1e-5, 1e-3) if in_float32 else (1e-6, 1e-6)

    def observed(forward: Forward, shapes: list[tuple[int, ...]]) -> list[object]:
        """The result, the inputs afterwards, and what each leaf was given."""
        replica, seen = replica_of(module, training), {path: list[Tensor]() for path in leaves}
        for path in leaves:
            leaf = fetch(replica, path)
            nn_modules.set_call(leaf, functools.partial(_made_up_result, leaf, path, seen[path]))
        inputs = [probe(shape, (str(i),), 8) for i, shape in enumerate(shapes)]
        with FixedDropout(), torch.no_grad():
            return [forward(replica, *inputs), inputs, seen]

    failure = ""
    for leading, attempt in itertools.product(_LEADING_SIZES, widths):
        shapes = [(*leading, width) for width in attempt]
        try:
            expected = observed(forwards[0], shapes)
        except Exception as error:  # A forward can raise anything on such input.
            failure = failure or first_line(error)
            continue
        try:
            actual = observed(forwards[1], shapes)
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except Exception:
            raise LeftAlone("its traced forward gives other numbers") from None
        return
    raise Untraceable(f"its forward cannot be checked on made-up input ({failure})")


def _made_up_result(
    leaf: nn.Module, path: Path, seen: list[Tensor], x: Tensor, /, *_: object, **__: object
) -> Tensor:
    seen.append(x.clone())
    features = features_of(leaf)
    return probe((*x.shape[:-1], features[1] if features else x.shape[-1]), path, 8)


def input_widths(module: nn.Module, forward: Forward) -> list[list[int]]:
    """For a module with projections."""
    own = [pair for pair in map(features_of, module.children()) if pair]
    own = own or [pair for pair in map(features_of, module.modules()) if pair]
    # A second argument is often a residual, which is as wide as the result.
    return [[width, *[own[-1][1]] * (len(required_arguments(forward)) - 1)] for width in dict(own)]
