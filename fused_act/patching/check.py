"""Runs a rewritten forward beside the module's own, since a trace can miss what Python did."""

import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.patching.standins import LeftAlone, Path, StandIns, features_of, first_line

_LARGEST_TENSOR = 2**20


def _probe(shape: tuple[int, ...], path: Path, spread: float) -> Tensor:
    """Always the same for one name. With a spread of 8 its sizes reach 1500."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(path).encode()))
    return (
        torch.rand(shape, generator=generator, dtype=torch.float64)
        .sub_(0.5)
        .mul_(2 * spread)
        .sinh_()
    )


def _observed(
    function: Callable[..., Any],
    module: nn.Module,
    inlined: Collection[Path],
    shapes: Sequence[tuple[int, ...]],
    training: bool,
) -> list[Any]:
    """What it returns, leaves in its inputs and gives to each child. The children return probes."""
    seen: list[tuple[Path, Any]] = []

    def leaf(path: Path, child: nn.Module) -> Callable[..., Tensor]:
        def stub(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append((path, x.clone()))
            features = features_of(child)
            return _probe((*x.shape[:-1], features[1] if features else x.shape[-1]), path, 8)

        return stub

    def tensor(path: Path, real: Tensor) -> Tensor:
        if real.is_floating_point() and real.numel() <= _LARGEST_TENSOR and path[:-1] in opened:
            return _probe(tuple(real.shape), path, 1)
        return torch.empty(real.shape, dtype=real.dtype, device="meta")

    opened = {(), *inlined}
    inputs = [_probe(shape, (str(i),), 8) for i, shape in enumerate(shapes)]
    with torch.random.fork_rng(devices=[]), torch.no_grad():  # the same dropout for both
        stand_ins = StandIns(leaf, tensor, inlined, training, watches_configs=False)
        result = function(stand_ins.of(module), *inputs)
    return [result, inputs, [x for _, x in sorted(seen, key=lambda call: call[0])]]


def check(
    original: Callable[..., Any],
    rewritten: Callable[..., Any],
    module: nn.Module,
    inlined: Collection[Path],
    arguments: int,
    training: bool,
) -> None:
    features = [pair for pair in map(features_of, module.children()) if pair]
    # A second argument is often a residual, which is as wide as the result.
    widths = (
        [features[0][0], *[features[-1][1]] * arguments] if features else _packed_widths(module)
    )
    failure = ""
    for width in widths[:1] if features else widths:
        shapes = [(1, 2, each) for each in [width, *widths[1:]][:arguments]]
        try:
            expected = _observed(original, module, inlined, shapes, training)
        except Exception as error:  # as in tracing
            failure = first_line(error)
            continue
        try:
            actual = _observed(rewritten, module, inlined, shapes, training)
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
        except Exception:
            raise LeftAlone("its traced forward gives other numbers") from None
        return
    raise LeftAlone(f"its forward cannot be checked on made-up input ({failure})")


def _packed_widths(experts: nn.Module) -> list[int]:
    sizes = {
        size for weight in experts.parameters() if weight.ndim == 3 for size in weight.shape[1:]
    }
    return [*sorted(sizes, reverse=True), 64]
