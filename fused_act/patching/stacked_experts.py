"""Runs transformers' stacked experts as one ``fa.moe``, with the activation traced from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_act import functional
from fused_act.backends.problems import Tensors
from fused_act.internals import huggingface, nn_modules, quantizers
from fused_act.matching import LeftAlone
from fused_act.nn.fp8_layers import frozen, why_unreadable
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.checks import FLOAT_DTYPES, ORDINARY, is_wrapper
from fused_act.ops.definition import Bound
from fused_act.patching import replicas, tracing
from fused_act.patching.forward import FusedForward, Patched
from fused_act.patching.fused_call import Request
from fused_act.patching.guards import ABSENT
from fused_act.patching.kernel_gaps import declines
from fused_act.patching.tracing import Forward, Trace

_ID_DTYPES = (torch.int64, torch.int32)
_Loras = Sequence[functional.LoRA | None]  # of the two stacks
_NO_LORA = None, None


class PatchedExperts(Patched):
    """Its forwards are only the activation, which transformers calls between the two GEMMs."""

    def __init__(self, module: nn.Module, original: Forward, request: Request, traces: list[Trace]):
        super().__init__(module, original, request, traces)
        for fused in self.by_mode:
            if not fused.tensors_of or bool(fused.fusions[0].layout) != bool(module.has_gate):
                raise LeftAlone("its activation is not one elementwise function of gate and up")
        self.names = huggingface.experts_tensor_names(module)
        self.transposed = bool(module.is_transposed)
        self.is_fp8 = huggingface.is_fp8_experts(type(module))
        self._interface = huggingface.interface_of(module)
        # Those that ``fa.moe`` may replace. The module's own loop is None, as in the interface.
        self._implementations = replicas.implementations_that_agree(
            module, [trace.guards for trace in traces], self._on_replica
        )
        self.own_precision = replicas.own_precision(module)

    @staticmethod
    def traced(module: nn.Module, original: Forward, training: bool) -> Trace:
        if reason := huggingface.why_experts_are_not_mlps(module):
            raise LeftAlone(reason)
        if huggingface.is_fp8_experts(type(module)) and (reason := _why_not_fp8(module)):
            raise LeftAlone(reason)
        # Nothing can be called from inside a GEMM, so every child is inlined.
        trace = tracing.trace(
            module, huggingface.experts_activation, training, tracing.has_usual_call
        )
        if trace.rejections:
            raise LeftAlone("its activation tests the shape of its input")
        trace.guards.require((), huggingface.has_flags, *huggingface.flags_of(module))
        return trace

    def input_width(self, module: nn.Module) -> int:
        return replicas.stacked_sizes(module)[0]

    def stands_for(self, forward: object) -> bool:
        """Loading any other FP8 model wraps the forward of FP8Experts once more."""
        return forward is self.original or (self.is_fp8 and huggingface.is_stock_experts(forward))

    def keeps_precision(self, implementation: str, dtype: torch.dtype, autocast: bool) -> bool:
        """Ours stands in for the loop too, which is the default of a model that upcasts in it."""
        is_loop = implementation in ("eager", huggingface.OUR_IMPLEMENTATION)
        return not is_loop or dtype not in self.own_precision[1 if autocast else 0]

    def replaces(self, implementation: str) -> bool:
        expected = self._implementations.get(implementation, ABSENT)
        if expected is None:
            return self.is_fp8 or not nn_modules.linear_is_watched()
        return implementation == huggingface.OUR_IMPLEMENTATION or (
            self._interface.get(implementation) is expected
        )

    def run(
        self, module: nn.Module, implementation: str, inputs: Tensors, loras: _Loras = _NO_LORA
    ) -> Tensor | None:
        """Takes x, the ids and the weights. Returns None to leave the call to transformers."""
        # transformers has no FP8 experts but those that need kernels from the Hub.
        serves = self.is_fp8 or not declines(inputs[0], self.spares_memory)
        serves = serves and self.replaces(implementation)
        if (fused := as_in_forward(self.for_call(module) if serves else None, module)) is None:
            return None
        stacks = nn_modules.tensors(module, self.names)
        if not _are_plain(*inputs, *stacks) or not _is_routing(*inputs):
            return None
        x, ids, weights = inputs
        device, dtype = stacks[0].device, stacks[0].dtype
        if x.device != device or stacks[0].shape[0] != module.num_experts:
            return None
        if (bound := _bind(fused, module, x, stacks[0].shape[1 + self.transposed])) is None:
            return None
        if self.is_fp8:
            fp8 = [frozen(quantizers.stack_of(module, name)) for name in self.names]
            return self._moe(inputs, fp8, loras, bound).to(x.dtype) if all(fp8) else None
        for stack in stacks:
            if stack.dtype != dtype or dtype not in FLOAT_DTYPES:
                return None
        kind = "cuda" if x.is_cuda else device.type  # which makes a new string each time
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        if not self.keeps_precision(implementation, dtype, autocast):
            return None
        if not autocast:
            return self._moe(inputs, stacks, loras, bound) if x.dtype == dtype else None
        if implementation in huggingface.IGNORING_AUTOCAST:
            with torch.autocast(kind, enabled=False):
                return self._moe((x.to(dtype), ids, weights), stacks, loras, bound).to(x.dtype)
        is_cast = x.dtype == dtype or torch.float64 not in (x.dtype, dtype)
        return self._moe(inputs, stacks, loras, bound).to(x.dtype) if is_cast else None

    def _moe(
        self,
        inputs: Tensors,
        stacks: Sequence[Any],
        loras: _Loras,
        bound: Bound,
        is_probe: bool = False,
    ) -> Tensor:
        if self.transposed:  # not .mT, which the TorchScript exporter to ONNX lacks
            stacks = stacks[0].transpose(1, 2), stacks[1].transpose(1, 2), *stacks[2:]
        return functional.moe(
            *inputs,
            *stacks,
            activation=bound,
            layout=bound._options.get("layout", "gate_up"),
            recompute=self.recompute,
            lora_in=loras[0],
            lora_out=loras[1],
            fp8=False if is_probe or self.fp8 is None else self.fp8,
        )

    def _on_replica(self, replica: nn.Module, *inputs: Tensor) -> Tensor:
        width = self.input_width(replica)
        if (bound := _bind(self.by_mode[replica.training], replica, inputs[0], width)) is None:
            raise LeftAlone("its activation does not fit its weights")
        return self._moe(inputs, nn_modules.tensors(replica, self.names), _NO_LORA, bound, True)


def _why_not_fp8(module: nn.Module) -> str | None:
    names = huggingface.experts_tensor_names(module)
    reasons = (why_unreadable(quantizers.stack_of(module, name)) for name in names)
    return quantizers.why_experts_are_unknown(type(module)) or next(filter(None, reasons), None)


def _bind(fused: FusedForward, module: nn.Module, x: Tensor, width: int) -> Bound | None:
    """None if the op would differ from the module's activation on rows of that width."""
    fusion = fused.fusions[0]
    if fusion.fixed or fused.tensors_of is None:
        return fusion.fixed if fusion.fits(x, width, ()) else None
    tensors = fused.tensors_of(module)
    fits = _are_plain(*tensors) and fusion.fits(x, width, tensors)
    return fusion.match.bind(tensors) if fits else None


def _are_plain(*tensors: object) -> bool:
    for tensor in tensors:
        if type(tensor) not in ORDINARY and (not isinstance(tensor, Tensor) or is_wrapper(tensor)):
            return False
    return True


def _is_routing(x: Tensor, ids: Tensor, weights: Tensor) -> bool:
    """transformers' implementations each take a few other forms too."""
    return (
        x.ndim == ids.ndim == 2
        and ids.shape == weights.shape
        and ids.shape[0] == x.shape[0]
        and ids.dtype in _ID_DTYPES
        and x.dtype in FLOAT_DTYPES
        and weights.dtype in FLOAT_DTYPES
        and x.device == ids.device == weights.device
    )
