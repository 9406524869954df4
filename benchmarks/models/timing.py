"""What the compiling and the measuring processes of the part `models` run."""

import gc
import time
import types
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import fused_act as fa
from benchmarks.models.cases import Case
from benchmarks.models.steps import Scale, Setup, llama
from fused_act.backends import registry
from fused_act.measuring import comparing
from fused_act.measuring.comparison import Figures
from fused_act.measuring.stepping import Stepper
from fused_act.measuring.turns import Pace

_OPTIONS = {"patched": {}, "with recompute": {"recompute": True}}
_prepared: list[Setup] = []


class Result(NamedTuple):
    figures: dict[str, Figures]  # of each contender, beside stock
    fused: int  # MLPs in "patched" with a call that is fused


def has_registry() -> bool:
    return registry.load().module is not None


def first_patch_seconds() -> float:
    with torch.device("meta"):
        model = llama(Scale.FULL, layers=80, hidden=8192, intermediate=28672)
    start = time.perf_counter()
    fa.patch(model)
    return time.perf_counter() - start


def _use_liger(llama: Any) -> None:
    from liger_kernel.transformers.swiglu import LigerSwiGLUMLP

    for layer in llama.model.layers:
        layer.mlp.forward = types.MethodType(LigerSwiGLUMLP.forward, layer.mlp)


def _undo_liger(llama: Any) -> None:
    for layer in llama.model.layers:
        vars(layer.mlp).pop("forward", None)


def _warmed_up(case: Case, names: Sequence[str], scale: Scale, device: str, steps: int) -> Setup:
    """Its model is stock, and has taken that many steps as each contender."""
    with torch.device(device):  # initialising on the CPU would take longer than measuring
        setup = case.build(scale)
    if case.compiled:
        setup = setup._replace(model=torch.compile(setup.model, fullgraph=True, dynamic=False))
    model = setup.model
    warnings.filterwarnings("ignore", "fa.patch found nothing")  # the count says so
    for name in names:
        if name == "Liger":
            _use_liger(model)
        elif name != "stock":
            fa.patch(model, **_OPTIONS[name])
        setup.warm_up(model)
        for _ in range(steps):
            setup.step(model)
        (_undo_liger if name == "Liger" else fa.unpatch)(model)
    return setup


def compile_kernels(case: Case, contender: str) -> None:
    steps = 20 if case.new_token_counts else 1  # the count decides the tile
    _warmed_up(case, [contender], Scale.ONE_LAYER, "cuda", steps)


def prepare(
    case: Case, names: Sequence[str], scale: Scale = Scale.FULL, device: str = "cuda"
) -> None:
    """Builds the model and loads its kernels, so other processes may use the GPU meanwhile."""
    _prepared.clear()
    gc.collect()
    torch.cuda.empty_cache()
    _prepared.append(_warmed_up(case, ["stock", *names], scale, device, steps=1))
    torch.get_device_module(device).synchronize()


def measure(case: Case, names: Sequence[str]) -> Result:
    """Compares what was last prepared."""
    model, _, forward, _ = _prepared.pop()
    figures, fused = {}, 0
    for name in names:
        if name == "Liger":
            with Stepper(model, forward) as stepper:
                sides = lambda: _undo_liger(model), lambda: _use_liger(model)
                figures[name] = comparing.measure(stepper, *sides, Pace())
            _undo_liger(model)
            continue
        if case.turns:
            pace = Pace(seconds=2.0, turns=case.turns, calls=case.calls)
            result = comparing.compare_at(pace, model, forward, _OPTIONS[name])
        else:
            result = fa.compare(model, forward, **_OPTIONS[name])
        figures[name] = result._figures
        if name == "patched":
            fused = sum(counts["fused"] > 0 for counts in result.calls.values())
    return Result(figures, fused)
