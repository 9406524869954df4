"""``fa.compare``: measures a model with and without ``fa.patch``.

The one model is switched between its two forms. A copy would miss whatever refers to the original,
such as hooks, offloading, or a step that ignores its argument.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.internals import quantizers
from fused_act.measuring.comparison import Comparison, Figures, Mismatch
from fused_act.measuring.counting import counting
from fused_act.measuring.stepping import RESULT, StepFunction, Stepper
from fused_act.measuring.turns import Pace, take_turns
from fused_act.nn.fp8_layers import PLAN
from fused_act.patching import Report, fp8_models, patch, swap

# Some gradients, such as that of a key's bias, are nothing but rounding errors. So none counts as
# smaller than this share of the largest.
_SMALLEST_GRADIENT = 1e-3
_PART = 2**24  # elements that are compared at once, so that an embedding needs no float32 copy


def compare(model: nn.Module, step: StepFunction, **options: Any) -> Comparison:
    """Measures ``fa.patch(model, **options)`` against the model as it is, and leaves it as it was.

    ``step(model)`` runs one forward and returns a tensor. If that requires grad, its backward runs
    too. The result has ``time``, ``noise``, ``peak_memory`` and ``error``. Printed, it also gives a
    verdict, and for each block the calls that were fused or declined.
    """
    return compare_at(Pace(), model, step, options)


def compare_at(
    pace: Pace, model: nn.Module, step: StepFunction, options: Mapping[str, Any]
) -> Comparison:
    _check(model, step)
    was_patched = any(PLAN in vars(module) for module in model.modules())
    with Stepper(model, step) as stepper, _patched(model, options) as (report, use_stock, use_ours):
        with counting({name: model.get_submodule(name) for name in report.patched}) as calls:
            stepper.forward()
        figures = measure(stepper, use_stock, use_ours, pace)
    return Comparison(figures, was_patched, report, calls)


def measure(
    stepper: Stepper, use_stock: Callable[[], None], use_other: Callable[[], None], pace: Pace
) -> Figures:
    """Each of the two functions puts the stepper's model in one of its forms."""

    def side(is_other: bool) -> Callable[[], None]:
        (use_other if is_other else use_stock)()
        stepper.rewind_generators()
        return stepper.run

    # These steps also compile the kernels, and allocate what is kept, such as cuBLAS's workspace.
    use_stock()
    expected = {name: _flat(each).to("cpu", copy=True) for name, each in stepper.results()}
    own_mismatch = _mismatch(stepper.results(), expected)
    use_other()
    mismatch = _mismatch(stepper.results(), expected)
    del expected
    stock, other = (_peak_bytes(side(is_other), stepper.devices) for is_other in (False, True))
    timing = take_turns(side, stepper.devices, pace)
    return Figures(timing, (stock, other) if stock else None, mismatch, own_mismatch)


def _check(model: object, step: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare: model must be an nn.Module, not {type(model).__name__}.")
    if not callable(step):
        raise TypeError(
            f"compare: step must be a function of the model, not {type(step).__name__}. "
            "Pass, for example, lambda model: model(**batch).loss."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("compare: the model has lazy layers. Call it once first.")
    if any(map(quantizers.next_call_decompresses, model.modules())):
        raise ValueError(
            "compare: a stock step would decompress this model's weights for good. To compare with "
            "the 16-bit model that results, call it once first."
        )
    distributed = torch.distributed
    has_ranks = distributed.is_available() and distributed.is_initialized()
    if has_ranks and distributed.get_world_size() > 1:
        raise RuntimeError(
            "compare: ranks would take different numbers of turns, and wait for each other "
            "forever. Run it in one process, with fewer layers if the model is too large."
        )


@contextlib.contextmanager
def _patched(
    model: nn.Module, options: Mapping[str, Any]
) -> Iterator[tuple[Report, Callable[[], None], Callable[[], None]]]:
    """Also yields functions that put the model in its form before the patch, and after it."""

    def use(forms: Mapping[nn.Module, Any]) -> None:
        for module, form in forms.items():
            swap.restore(module, *form)

    def changed() -> dict[nn.Module, Any]:
        return {module: form for module, form in forms.items() if swap.form_of(module) != form}

    forms = {module: swap.form_of(module) for module in model.modules()}
    try:
        report, before = patch(model, **options), changed()
        after = {module: swap.form_of(module) for module in before}
        yield report, partial(use, before), partial(use, after)
    finally:
        use(changed())
        fp8_models.allow_training(model, {each for each in model.modules() if PLAN in vars(each)})


def _peak_bytes(run: Callable[[], None], devices: Iterable[torch.device]) -> int:
    """What a step allocates at most, summed over the devices whose allocators can tell."""
    meters = {device: torch.get_device_module(device) for device in devices}
    meters = {d: meter for d, meter in meters.items() if hasattr(meter, "max_memory_allocated")}
    for device, meter in meters.items():
        meter.reset_peak_memory_stats(device)
    before: int = sum(meter.memory_allocated(device) for device, meter in meters.items())
    run()
    return int(sum(meter.max_memory_allocated(device) for device, meter in meters.items())) - before


def _flat(tensor: Tensor) -> Tensor:
    return tensor.to_dense().flatten()


def _mismatch(results: Iterable[tuple[str, Tensor]], expected: Mapping[str, Tensor]) -> Mismatch:
    norms = {name: _norms(_flat(each), expected.get(name)) for name, each in results}
    norms |= {name: _norms(None, expected[name]) for name in expected.keys() - norms.keys()}
    floor = _SMALLEST_GRADIENT * max((n[1] for k, n in norms.items() if k != RESULT), default=0)
    return max(
        Mismatch(distance / max(size, floor * (name != RESULT), math.ulp(0)), name)
        for name, (distance, size) in norms.items()
    )


def _norms(actual: Any, expected: Any) -> tuple[float, float]:
    """Of the difference, and of what was expected. A gradient that one side lacks is zero."""
    actual = torch.zeros_like(expected) if actual is None else actual
    expected = torch.zeros_like(actual) if expected is None else expected
    if actual.shape != expected.shape or (len(expected) and expected.isnan().all()):
        return math.inf, 0.0
    distance, size, dtype = 0.0, 0.0, torch.promote_types(actual.dtype, torch.float32)
    for ours, stocks in zip(actual.split(_PART), expected.split(_PART)):
        ours, stocks = ours.to(dtype), stocks.to(ours.device).to(dtype)
        # Masked logits are infinite on both sides.
        is_same = torch.isclose(ours, stocks, rtol=0, atol=0, equal_nan=True)
        distance = math.hypot(distance, (ours - stocks).masked_fill_(is_same, 0).norm())
        size = math.hypot(size, stocks.nan_to_num(0, 0, 0).norm())
    return math.inf if math.isnan(distance) else distance, size
