"""Registers ``linear_act``, ``mlp`` and their two helpers with torch.library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.integrations import flops, onnx
from fused_act.integrations.dtensor import rules
from fused_act.integrations.inductor import decompositions
from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.family import flattened, with_twin
from fused_act.ops.gemm import backward, execution, operands, unfused
from fused_act.ops.gemm.execution import Executor, Kernel
from fused_act.ops.plans import settle, settle_and_guard
from fused_act.ops.pointwise.autograd import needs_gradient
from fused_act.ops.pointwise.calls import Arguments, check_strided

_LAYER = "Tensor x, Tensor weight, Tensor? bias=None, Tensor? up_weight=None, Tensor? up_bias=None"
_BLOCK = (
    "Tensor x, Tensor w_in, Tensor w_out, Tensor? b_in=None, Tensor? b_out=None, "
    "Tensor? w_up=None, Tensor? b_up=None"
)
_OPTIONS = (
    '*, str activation, float[]? scalars=None, str layout="gate_up", str precision="accurate", '
    "str? backend=None"
)

_library = torch.library.Library("fused_act", "FRAGMENT")


def _register_with_twin(schema: str, *facts: Any, **more: Any) -> list[pytorch.OpOverload]:
    return [_register(each, *facts, **more) for each in with_twin(schema)]


def _register(
    schema: str,
    executor: Executor,
    weights: Sequence[int],
    prepare: backward.Prepare | None = None,
    then: Callable[[Kernel], Kernel] = lambda kernel: kernel,
) -> pytorch.OpOverload:
    """Transforms and DTensors take the unfused form, as gradients do without ``prepare``.

    ``weights`` are the positions of those arguments. ``then`` adds to a kernel what follows the
    executor's product.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: pytorch.OpOverload = getattr(torch.ops.fused_act, name).default
    run, fake, composed = then(executor.run), then(executor.fake), then(executor.unfused)
    result = (lambda outputs: outputs) if schema.endswith("[]") else (lambda outputs: outputs[0])

    def differentiable(arguments: Arguments, options: Mapping[str, Any]) -> list[Tensor]:
        assert prepare
        return [prepare(arguments, options, False)(arguments)]

    def checked(kernel: Kernel, arguments: Arguments, options: dict[str, Any]) -> Any:
        executor.describe(arguments, settle_and_guard(options))
        return result(kernel(arguments, options))

    @pytorch.hidden_from_dynamo
    def device_kernel(*arguments: Any, **options: Any) -> Any:
        check_strided(name, *flattened(arguments))
        return result(run(flattened(arguments), settle(options)))

    @pytorch.hidden_from_dynamo
    def composed_kernel(*arguments: Any, **options: Any) -> Any:
        return checked(composed, flattened(arguments), options)

    @pytorch.hidden_from_dynamo
    def autograd_kernel(keyset: pytorch.KeySet, /, *arguments: Any, **options: Any) -> Any:
        plain, tensors = pytorch.is_plain(keyset), flattened(arguments)
        if not plain:
            pytorch.notice_compiled_forward_mode()
            if rules.any_dtensor(tensors):
                return checked(composed, tensors, options)
        if pytorch.transforms_active() or pytorch.has_tangent(tensors):
            return checked(composed, tensors, options)
        if needs_gradient(tensors):
            return checked(differentiable if prepare else composed, tensors, options)
        if plain:
            return result(run(tensors, settle(options)))
        # Such a policy may save aten.mm, which it must then see.
        if pytorch.checkpoint_policy_skips(op, *arguments, **options):
            return checked(composed, tensors, options)
        return pytorch.below_autograd(op, keyset, *arguments, **settle_and_guard(options))

    _library.impl(op, device_kernel, "CompositeExplicitAutograd")
    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    for key in ("FuncTorchBatched", "Batched"):
        _library.impl(op, composed_kernel, key)
    torch.library.register_fake(
        op, lambda *a, **o: result(fake(flattened(a), settle_and_guard(o))), lib=_library
    )
    # Under inference mode, DTensors do not pass through the kernel for autograd.
    rules.register(op.name(), lambda _, a, o: composed_kernel(*a, **o))
    flops.register(op, weights)
    if name.endswith("_learnable"):
        decompositions.offer_cpu_scalars(op)
    onnx.register(_library, op, lambda *a, **o: result(composed(flattened(a), o)))
    return op


def _with_last_layer(first_layer: Kernel) -> Kernel:
    def kernel(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
        block = operands.Block(*arguments[: operands.BLOCK])
        return [operands.linear(first_layer(arguments, options)[0], block.w_out, block.b_out)]

    return kernel


def _autocast_kernel(op: pytorch.OpOverload, device_type: str) -> Callable[..., Any]:
    @pytorch.hidden_from_dynamo
    def kernel(*arguments: Any, **options: Any) -> Any:
        cast = autocast.cast_for_product(arguments, device_type)
        if op in _linear_acts:
            activation = operands.layer_call(flattened(cast), options).activation
            if autocast.widens(activation.variant, cast[0].dtype, device_type):
                return unfused.linear_act(flattened(cast), options)[0]
        with pytorch.without_autocast():
            return op(*cast, **options)

    return kernel


_linear_acts = _register_with_twin(
    f"linear_act({_LAYER}, {_OPTIONS}) -> Tensor",
    execution.LAYER,
    (1, 3),
    backward.prepare_linear_act,
)
_mlps = _register_with_twin(
    f"mlp({_BLOCK}, {_OPTIONS}, bool recompute=False) -> Tensor",
    execution.BLOCK,
    (1, 2, 5),
    backward.prepare_mlp,
    then=_with_last_layer,
)
# Gives a pre-activation for each weight, and then the value. ``after`` is not read: it stops
# torch.compile from moving a recomputation into the forward, and keeping its result.
_register_with_twin(
    f"_linear_act_for_backward({_LAYER}, Tensor? after=None, {_OPTIONS}) -> Tensor[]",
    execution.KEEPING,
    (1, 3),
)
# As an activation's own backward op, with ``grad @ w_out`` for its incoming gradient.
_register_with_twin(
    "_mlp_backward(Tensor grad, Tensor w_out, Tensor x, Tensor? up=None, "
    f"{_OPTIONS}, bool return_value=False) -> Tensor[]",
    execution.BACKWARD,
    (1,),
)
for _device_type, _key in autocast.KEYS.items():
    for _op in (*_linear_acts, *_mlps):
        _library.impl(_op, _autocast_kernel(_op, _device_type), _key)
