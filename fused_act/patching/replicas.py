"""Compares ``fa.moe`` with transformers' implementations on a small replica of stacked experts.

Their code loops over tensors and cannot be traced. A class promises that all of them compute the
same function, and this finds one that does not.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fused_act.internals import cpython, huggingface, nn_modules
from fused_act.matching import LeftAlone
from fused_act.patching.guards import Guards, Path, fetch
from fused_act.patching.verify import FixedDropout, probe, probe_like

_EXPERTS, _HIDDEN, _TOP_K = 3, 5, 2
_SCALES = (0.01, 0.1, 1.0, 1.0, 10.0, 100.0, 1e3, 1e5)  # of the tokens, so that some meet any clamp


def implementations_that_agree(
    module: nn.Module, names: Sequence[str], guards: Sequence[Guards], fused: Callable[..., Any]
) -> dict[str, Any]:
    """Maps their names to their functions, and "eager" to None. ``guards`` has each mode's."""
    generic, loop = huggingface.generic_implementations(), huggingface.experts_loop(type(module))
    # The generic ones share one definition, and this one takes float64.
    if not _agrees(huggingface.batched_implementation(), fused, module, names):
        raise LeftAlone("transformers computes other numbers for it than fa.moe does")
    is_guarded = all(_reads_only_guarded(loop, module, names, each) for each in guards)
    return generic | ({"eager": None} if is_guarded and _agrees(loop, fused, module, names) else {})


def _reads_only_guarded(loop: Any, module: nn.Module, names: Sequence[str], guards: Guards) -> bool:
    """Another attribute, such as a scale that is 1 for now, could change unnoticed."""
    guarded = {facts[0] for path, _, facts in guards.on_module if not path and facts}
    read = cpython.attributes_read(loop) - {
        *names,
        "num_experts",
        *huggingface.EXPERTS_FLAGS,
        *guarded,
    }
    return not any(hasattr(module, name) and not hasattr(nn.Module, name) for name in read)


def _agrees(
    stock: Callable[..., Any], fused: Callable[..., Any], module: nn.Module, names: Sequence[str]
) -> bool:
    x, ids, weights = replica_inputs(torch.float64)
    with contextlib.suppress(Exception), torch.no_grad():  # their code can raise anything
        for training in (False, True):
            replica = replica_of(module, names, torch.float64).train(training)
            with FixedDropout():
                expected = stock(replica, x.clone(), ids.clone(), weights.clone())
            error = (fused(replica, x, ids, weights) - expected).abs().amax(1)
            # Some models take a step in float32. An exponential overflows on the largest tokens.
            is_close = error <= 1e-5 * expected.abs().amax(1)
            if not (is_close[:2].all() and is_close[expected.isfinite().all(1)].all()):
                return False
        return True
    return False


def stacked_sizes(module: nn.Module) -> tuple[int, int]:
    """The widths of the activation's input and of its result."""
    # Reading a parametrized weight, as PEFT makes them during a call, would compute and cache it.
    first, second = (
        fetch(module, ("parametrizations", name, "original")).shape
        if is_parametrized(module, name)
        else getattr(module, name).shape
        for name in huggingface.experts_tensor_names(module)[:2]
    )
    if len(first) != 3 or len(second) != 3:
        raise LeftAlone("its weights are not stacks of matrices")
    return (first[2], second[1]) if module.is_transposed else (first[1], second[2])


def replica_inputs(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x = probe((len(_SCALES), _HIDDEN), ("x",), 1) * torch.tensor(_SCALES).double()[:, None]
    ids = torch.arange(len(x) * _TOP_K).remainder(_EXPERTS).view(-1, _TOP_K)
    return x.to(dtype), ids, probe(ids.shape, ("weights",), 1).to(dtype)


def replica_of(module: nn.Module, names: Sequence[str], dtype: torch.dtype) -> nn.Module:
    """It keeps the intermediate size, on which the activation may depend."""
    width, inner = stacked_sizes(module)
    order = -1 if module.is_transposed else 1
    sizes = (width, _HIDDEN)[::order], (_HIDDEN, inner)[::order], (width,), (_HIDDEN,)

    def made_up(real: Tensor, path: Path) -> Tensor:
        return probe_like(real, path).to(dtype if real.is_floating_point() else real.dtype)

    replica = nn_modules.replica(module, made_up)
    for name, size in zip(names, sizes):
        vars(replica)[name] = probe((_EXPERTS, *size), (name,), 1).to(dtype)
    vars(replica)["num_experts"] = _EXPERTS
    return replica
