"""Registers a formula's forward and backward ops with torch.library."""

import functools
from typing import Any

import torch

from fused_act.integrations import onnx
from fused_act.integrations import registry_kernels as native
from fused_act.integrations.dtensor import axes, rules
from fused_act.integrations.inductor import decompositions
from fused_act.integrations.onnx import plain_pointwise
from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.plans import Executor, note_redefinition
from fused_act.ops.pointwise import autograd, batching
from fused_act.ops.pointwise.calls import backward_call, forward_call
from fused_act.ops.pointwise.signature import Signature


class Registration:
    """The ops last as long as this object does."""

    def __init__(self, signature: Signature) -> None:
        self._forward = Executor(signature, forward_call)
        self._backward = Executor(signature, backward_call)
        self._register(signature)
        rules.register_on_shards(self.op.name(), axes.elementwise(self._forward))
        rules.register_on_shards(self.backward_op.name(), axes.elementwise(self._backward))

    def _register(self, signature: Signature) -> None:
        forward, backward = self._forward, self._backward
        self._library = library = torch.library.Library(signature.namespace, "FRAGMENT")
        names = [
            library.define(s, tags=(torch.Tag.pt2_compliant_tag,)) for s in signature.schemas()
        ]
        namespace = getattr(torch.ops, signature.namespace)
        op, backward_op = (getattr(namespace, name).default for name in names)
        self.op: pytorch.OpOverload = op
        self.backward_op: pytorch.OpOverload = backward_op

        @pytorch.hidden_from_dynamo
        def forward_kernel(*arguments: Any, **options: Any) -> Any:
            return forward.kernel(arguments, options)[0]

        @pytorch.hidden_from_dynamo
        def backward_kernel(*arguments: Any, **options: Any) -> Any:
            return backward.kernel(arguments, options)

        library.impl(op, forward_kernel, "CompositeExplicitAutograd")
        library.impl(backward_op, backward_kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(op, lambda *a, **o: forward.fake(a, o)[0], lib=library)
        torch.library.register_fake(backward_op, lambda *a, **o: backward.fake(a, o), lib=library)

        differentiable = autograd.forward_kernel(op, backward_op, forward)
        library.impl(op, differentiable, "Autograd", with_keyset=True)
        differentiable_backward = autograd.backward_kernel(backward_op, backward)
        library.impl(backward_op, differentiable_backward, "Autograd", with_keyset=True)
        autocast.register(library, op, forward)

        torch.library.register_vmap(op, batching.forward_rule(op, signature), lib=library)
        backward_rule = batching.backward_rule(backward_op, signature)
        torch.library.register_vmap(backward_op, backward_rule, lib=library)
        # The older vmap behind autograd.grad(is_grads_batched=True) cannot loop over this op.
        library.impl(
            backward_op, lambda *a, **o: autograd.through_aten(backward.signature, a, o), "Batched"
        )
        for each, executor in ((op, forward), (backward_op, backward)):
            decompositions.offer(each, executor)
            onnx.register(library, each, functools.partial(plain_pointwise.plain, executor))
        # Last, because the registry falls back on the kernels above.
        self._native = native.Attachment(op, forward, backward_op, backward)

    @property
    def signature(self) -> Signature:
        return self._forward.signature

    def replace(self, signature: Signature) -> None:
        """Puts another formula behind the same names, as when a notebook's cell runs again."""
        same_ops = _registered_facts(signature) == _registered_facts(self.signature)
        self._forward.reset(signature)
        self._backward.reset(signature)
        self._native.redefine()
        if not same_ops:
            self._native.detach()
            pytorch.undefine(self._library, [self.op, self.backward_op])
            self._register(signature)
        note_redefinition()


def _registered_facts(signature: Signature) -> object:
    return signature.schemas(), signature.formula.saves_output
