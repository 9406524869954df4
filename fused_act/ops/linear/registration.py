"""Registers ``linear_act``, ``mlp`` and their two helpers with torch.library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.ops import autocast, internals, onnx
from fused_act.ops.activation import flattened, with_twin
from fused_act.ops.autograd import needs_gradient
from fused_act.ops.calls import Arguments, check_strided
from fused_act.ops.execution import settle, settle_and_guard
from fused_act.ops.inductor import handover
from fused_act.ops.linear import autograd, calls, execution, flops, unfused
from fused_act.ops.linear.execution import Executor, Kernel
from fused_act.ops.sharding import dispatch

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


def _register_with_twin(schema: str, *facts: Any, **more: Any) -> list[internals.OpOverload]:
    return [_register(each, *facts, **more) for each in with_twin(schema)]


def _register(
    schema: str,
    executor: Executor,
    weights: Sequence[int],
    prepare: autograd.Prepare | None = None,
    then: Callable[[Kernel], Kernel] = lambda kernel: kernel,
) -> internals.OpOverload:
    """Transforms and DTensors take the unfused form, as gradients do without ``prepare``.

    ``weights`` are the positions of those arguments. ``then`` adds to a kernel what follows the
    executor's product.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: internals.OpOverload = getattr(torch.ops.fused_act, name).default
    run, fake, composed = then(executor.run), then(executor.fake), then(executor.unfused)
    result = (lambda outputs: outputs) if schema.endswith("[]") else (lambda outputs: outputs[0])

    def differentiable(arguments: Arguments, options: Mapping[str, Any]) -> list[Tensor]:
        assert prepare
        return [prepare(arguments, options, False)(arguments)]

    def checked(kernel: Kernel, arguments: Arguments, options: dict[str, Any]) -> Any:
        executor.describe(arguments, settle_and_guard(options))
        return result(kernel(arguments, options))

    @internals.hidden_from_dynamo
    def device_kernel(*arguments: Any, **options: Any) -> Any:
        check_strided(name, *flattened(arguments))
        return result(run(flattened(arguments), settle(options)))

    @internals.hidden_from_dynamo
    def composed_kernel(*arguments: Any, **options: Any) -> Any:
        return checked(composed, flattened(arguments), options)

    @internals.hidden_from_dynamo
    def autograd_kernel(keyset: internals.KeySet, /, *arguments: Any, **options: Any) -> Any:
        plain, tensors = internals.is_plain(keyset), flattened(arguments)
        if not plain:
            internals.notice_compiled_forward_mode()
            if dispatch.any_dtensor(tensors):
                return checked(composed, tensors, options)
        if internals.transforms_active() or internals.has_tangent(tensors):
            return checked(composed, tensors, options)
        if needs_gradient(tensors):
            return checked(differentiable if prepare else composed, tensors, options)
        if plain:
            return result(run(tensors, settle(options)))
        # Such a policy may save aten.mm, which it must then see.
        if internals.checkpoint_policy_skips(op, *arguments, **options):
            return checked(composed, tensors, options)
        return internals.below_autograd(op, keyset, *arguments, **settle_and_guard(options))

    _library.impl(op, device_kernel, "CompositeExplicitAutograd")
    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    for key in ("FuncTorchBatched", "Batched"):
        _library.impl(op, composed_kernel, key)
    torch.library.register_fake(
        op, lambda *a, **o: result(fake(flattened(a), settle_and_guard(o))), lib=_library
    )
    # Under inference mode, DTensors do not pass through the kernel for autograd.
    dispatch.register(op.name(), lambda _, a, o: composed_kernel(*a, **o))
    flops.register(op, weights)
    if name.endswith("_learnable"):
        handover.offer_cpu_scalars(op)
    onnx.register(_library, op, lambda *a, **o: result(composed(flattened(a), o)))
    return op


def _with_last_layer(first_layer: Kernel) -> Kernel:
    def kernel(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
        block = calls.Block(*arguments[: calls.BLOCK])
        return [calls.linear(first_layer(arguments, options)[0], block.w_out, block.b_out)]

    return kernel


def _autocast_kernel(op: internals.OpOverload, device_type: str) -> Callable[..., Any]:
    @internals.hidden_from_dynamo
    def kernel(*arguments: Any, **options: Any) -> Any:
        cast = autocast.cast_for_product(arguments, device_type)
        if op in _linear_acts:
            activation = calls.layer_call(flattened(cast), options).activation
            if autocast.widens(activation.variant, cast[0].dtype, device_type):
                return unfused.linear_act(flattened(cast), options)[0]
        with internals.without_autocast():
            return op(*cast, **options)

    return kernel


_linear_acts = _register_with_twin(
    f"linear_act({_LAYER}, {_OPTIONS}) -> Tensor",
    execution.LAYER,
    (1, 3),
    autograd.prepare_linear_act,
)
_mlps = _register_with_twin(
    f"mlp({_BLOCK}, {_OPTIONS}, bool recompute=False) -> Tensor",
    execution.BLOCK,
    (1, 2, 5),
    autograd.prepare_mlp,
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
