"""The forward and the backward op of a formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.checks import given
from fused_act.ops.family import LibraryOp, Redispatch
from fused_act.ops.plans import Arguments, Options, Plan, note_redefinition
from fused_act.ops.pointwise import autograd, calls, staging
from fused_act.ops.pointwise.calls import PointwiseCall
from fused_act.ops.pointwise.signature import Signature


class PointwiseOp(LibraryOp[PointwiseCall]):
    _x: int  # the position of x among the tensors, which is also that of the op among the schemas

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        # Each is called for a new formula, with whether the op is about to be registered anew.
        self.on_redefinition: list[Callable[[bool], None]] = []
        self.register(signature.namespace, signature.schemas()[self._x])

    def redefine(self, signature: Signature) -> None:
        old, self.signature = self.signature, signature
        anew = len({(each.schemas(), each.formula.saves_output) for each in (old, signature)}) > 1
        for notify in self.on_redefinition:
            notify(anew)
        if anew:
            self.on_redefinition.clear()
            pytorch.undefine(self, self.overloads)
            self.register(signature.namespace, signature.schemas()[self._x])

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        return staging.make_plan(self.describe(tensors, options), tensors, options["backend"])

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return autograd.through_aten(self.describe(tensors, options))

    def vmap(self, batched: Arguments, options: Options) -> list[Tensor]:
        """The batch becomes a leading dimension of one call, unless elements share a tensor."""
        arity, forward_tensors = self.signature.formula.arity, batched[self._x :]
        if given(*forward_tensors[arity:]):
            return super().vmap(batched, options)
        # One sample decides: with the batch dimension, a 0-d input would promote or be split.
        inputs = given(*forward_tensors)
        if len(inputs) < arity:
            calls.check_packed(self.signature, inputs[0].shape[1:])
        dtype = calls.result_dtype([(t.dtype, t.ndim - 1) for t in inputs])
        # Ranks are padded behind the batch dimension, so that the samples broadcast.
        rank = max(t.ndim for t in given(*batched))
        padded = [t if t is None else t[(slice(None), *[None] * (rank - t.ndim))] for t in batched]
        results = self.dispatch(padded, options)
        mask = options.get("output_mask") or [self._x] * len(batched)  # a forward has no gradients
        sources = given(*(tensor for tensor, needed in zip(forward_tensors, mask) if needed))
        gradients = [result.reshape(source.shape) for result, source in zip(results, sources)]
        return gradients + [value.to(dtype) for value in results[len(sources) :]]


class PointwiseBackward(PointwiseOp):
    _x = 1

    def describe(self, tensors: Arguments, options: Options) -> PointwiseCall:
        return calls.backward_call(self.signature, tensors, options)


class PointwiseForward(PointwiseOp):
    _x = 0

    def __init__(self, signature: Signature) -> None:
        self.signature, self.backward = signature, PointwiseBackward(signature)
        self._function = autograd.function_for(self, self.backward, lambda: self.signature)
        super().__init__(signature)

    def redefine(self, signature: Signature) -> None:
        """Puts another formula behind the same names, as when a notebook's cell runs again."""
        self.backward.redefine(signature)
        super().redefine(signature)
        note_redefinition()

    def describe(self, tensors: Arguments, options: Options) -> PointwiseCall:
        return calls.forward_call(self.signature, tensors, options)

    def record(
        self, tensors: Arguments, options: Options, redispatch: Redispatch | None
    ) -> list[Tensor]:
        if redispatch is None:
            return [self._function.apply(None, options, *tensors)]
        reverse_mode, forward_mode = torch.is_grad_enabled(), pytorch.forward_grad_enabled()

        def below() -> list[Tensor]:
            # A Function switches both modes off, but a transform's lower levels need them.
            with (
                torch.set_grad_enabled(reverse_mode),
                pytorch.set_forward_grad_enabled(forward_mode),
            ):
                return redispatch()

        with pytorch.allow_single_level_function():
            return [self._function.apply(below, options, *tensors)]

    def transform(
        self, tensors: Arguments, options: Options, redispatch: Redispatch
    ) -> list[Tensor]:
        if pytorch.SINGLE_LEVEL.active or not pytorch.transforms_active():
            return self.record(tensors, options, redispatch)  # it has a rule for forward mode too
        formula = self.signature.formula
        if formula.backward is not None and not formula.built_in:
            raise NotImplementedError(
                f"{formula.name}: with this version of torch, torch.func would miss the formula's "
                "own backward. Use torch.autograd."
            )
        return self.composite(tensors, options)

    def follows_autocast(self, key: str) -> bool:
        # A built-in stands for PyTorch's function of that name. Autocast widens few of those
        # (softplus), and without a kernel it costs the others nothing.
        formula = self.signature.formula
        return not formula.built_in or pytorch.aten_has_kernel(formula.name, key)

    def autocast(self, tensors: Any, options: Options, device_type: str) -> list[Tensor]:
        named = dict(zip(self.signature.tensor_names, tensors))
        variant, _ = self.signature.formula.select({**options, **named})
        if autocast.widens(variant, tensors[0].dtype, device_type):
            tensors = (tensors[0].float(), *tensors[1:])
        return super().autocast(tensors, options, device_type)
