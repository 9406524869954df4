"""Writes the program of a checked call, for every token count of its bucket."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_act.backends import devices
from fused_act.backends.operands import Operand, is_aligned
from fused_act.backends.program import Argument, ByToken, Program, ProgramWriter, Run, bucket_of
from fused_act.formula.isolation import in_clean_state
from fused_act.internals import pytorch
from fused_act.ops.mlp.backward import Backward
from fused_act.ops.mlp.call import MlpCall
from fused_act.ops.mlp.checks import check_offsets
from fused_act.ops.mlp.forward import Forward
from fused_act.ops.mlp.operands import source_of
from fused_act.ops.mlp.workspace import Settings, Workspace

_BY_TOKEN = ("x", "y", "scale", "keep", "base", "rank", "pre", "value")


def least_rank(name: str) -> int:
    """The rank from which a tensor has a row for each token, or 0 if it never has.

    A program takes such a tensor dense, so that its strides never change a kernel or a bit.
    """
    if name in ("routing", "grad_pre"):  # Offsets have one dimension.
        return 2
    return int(name != "pre" and source_of(name).partition("_")[0] in _BY_TOKEN)


def follows_tokens(name: str, tensor: Tensor) -> bool:
    return 0 < least_rank(name) <= tensor.ndim


def with_any_inputs(run: Run, call: MlpCall[Tensor], names: Sequence[str]) -> Run:
    """Lays out the inputs as the program takes them, if those of this call are not."""
    device = call.device

    def prepared(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or name == "pre":
            return tensor
        if not follows_tokens(name, tensor):
            return devices.moved(tensor, device)
        is_dense = tensor.is_contiguous() and is_aligned(tensor)
        return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)

    if all(prepared(*pair) is pair[1] for pair in call.tensors.items()):
        return run
    return lambda inputs, targets=(): run([*map(prepared, names, inputs)], targets)


def settings_on(device: torch.device) -> Settings:
    if device.type != "cuda":
        return Settings()
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Settings(pytorch.reserved_processors(), tf32, torch.cuda.is_current_stream_capturing())


def in_one_dimension(call: MlpCall[Tensor]) -> MlpCall[Operand]:
    """The same call without its tensors' memory, and with its bucket's tokens."""
    tokens = bucket_of(math.prod(call.sizes.leading))
    flat = dataclasses.replace(call, sizes=call.sizes._replace(leading=(tokens,)))
    operands = {}
    for name, tensor in call.tensors.items():
        if name in ("routing", "scale") and not call.presorted:
            dense = Operand.dense(name, (tokens, *call.sizes.top_k), tensor.dtype)
            is_dense = follows_tokens(name, tensor)  # as all are but the ids of a lone token
            operands[name] = dense if is_dense else Operand.like(name, tensor[None])
        elif follows_tokens(name, tensor):
            shape = (tokens,) if name == "scale" else flat.shape_of(name)
            operands[name] = Operand.dense(name, shape, tensor.dtype)
        elif name != "pre":
            operands[name] = Operand.like(name, tensor)
    learnable = [each for name, each in operands.items() if name.startswith("learnable")]
    activation = call.activation.with_learnable(learnable)
    return dataclasses.replace(flat, tensors=operands, activation=activation)  # type: ignore[return-value, arg-type]


def write(
    call: MlpCall[Operand], inputs: Sequence[str], settings: Settings, is_inference: bool
) -> tuple[Program, bool]:
    """Also returns whether the program holds for all settings but the first."""

    def run() -> tuple[Program, bool]:
        program = ProgramWriter(call.device, call.sizes.leading[0], inputs)
        work = Workspace(program, call, settings)
        outputs = [_shaped(call, *pair) for pair in zip(call.wanted, _outputs(work, is_inference))]
        return program.finish(outputs), not work.needs_python

    # Compilers leave cycles that hold every frame above them, and so would the caller's tensors.
    return in_clean_state(run)


def _outputs(work: Workspace, is_inference: bool) -> list[Operand]:
    call, program = work.call, work.program
    if call.presorted and call.device.type == "cpu":
        program.call(check_offsets, call.tensors["routing"], next(iter(call.tensors.values())))
    if call.is_routed and not (work.rows and call.sizes.stack[0]):
        return [_zeros(work, name) for name in call.wanted]
    if any(name.startswith("grad_") for name in call.wanted):
        direction: Forward = Backward(work)
    else:
        direction = Forward(work, "pre_in" in call.wanted, is_inference)
    outputs = [direction.output(name) for name in call.wanted]
    if direction.rows and (
        kept := [t for n, t in zip(call.wanted, outputs) if _is_sorted(call, n)]
    ):
        direction.rows.clear_tail(*kept)
    direction.factors.fill()
    return outputs


def _zeros(work: Workspace, name: str) -> Operand:
    shape, dtype = work.call.shape_of(name), work.call.dtype_of(name)
    if name.endswith(".T"):
        return work.program.zeros((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    return work.program.zeros(shape, dtype)


def _is_sorted(call: MlpCall[Operand], name: str) -> bool:
    return call.is_routed and name.startswith(("pre_", "rank_"))


def _shaped(call: MlpCall[Operand], name: str, output: Operand) -> Argument:
    if not least_rank(name) or _is_sorted(call, name):
        return output
    return ByToken(output.view(*call.shape_of(name)))
