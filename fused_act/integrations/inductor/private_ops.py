"""The two private ops that our decompositions put into Inductor's graph.

A formula stays one ``pointwise`` node until code is generated. Spelled out in ATen, its float32
intermediates could be saved for the backward, and its special functions would be libdevice's
slower ones.

``to_gpu`` moves a CPU scalar. With mode="reduce-overhead", Inductor would otherwise capture our op
together with the scalar's value. ATen's own ops will not do for the move: Inductor 2.11 then saves
a GPU tensor for a backward that reads it on the CPU, and crashes.
"""

import json
from typing import Any

import torch

from fused_act.backends import aten, devices
from fused_act.backends.problems import Tensors
from fused_act.formula.listing import Listing, to_graph
from fused_act.internals.optional import Integration

INDUCTOR = Integration(
    "Inductor",
    "compiled code calls its ops without fusing them with others",
    "torch._functorch.partitioners:pointwise_ops",
    "torch._inductor.decomposition:decompositions",
    "torch._inductor.decomposition:fast_random_decomps",
    "torch._inductor.lowering:constrain_to_fake_tensors",
    "torch._inductor.lowering:fallback_handler",
    "torch._inductor.lowering:lowerings",
    "torch._inductor.lowering:make_fallback",
    "torch._inductor.lowering:make_pointwise",
    "torch._inductor.lowering:register_lowering",
    "torch._inductor.ops_handler:OpsHandler",
    "torch._inductor.virtualized:ops",
)

_library = torch.library.Library("_fused_act", "FRAGMENT")
# The operands have one shape. ``formula`` is a Listing with one result, computed in float32.
_library.define(
    "pointwise(Tensor[] operands, str formula, bool fast, ScalarType dtype, int like) -> Tensor",
    tags=(torch.Tag.pointwise, torch.Tag.flexible_layout),
)
pointwise = torch.ops._fused_act.pointwise.default


def graph_of(formula: str) -> torch.fx.Graph:
    return to_graph(Listing(*json.loads(formula)))


@torch.library.register_fake(pointwise, lib=_library)
def _allocate(
    operands: Tensors, formula: str, fast: bool, dtype: torch.dtype, like: int
) -> torch.Tensor:
    return torch.empty_like(operands[like], dtype=dtype)


def _evaluate(operands: Tensors, formula: str, *options: Any) -> torch.Tensor:
    """For Inductor's constant folding, and compilers that borrow its decompositions."""
    (result,) = aten.function_of(graph_of(formula))(*(x.float() for x in operands))
    output: torch.Tensor = _allocate(operands, formula, *options)
    return output.copy_(result)


_library.impl(pointwise, _evaluate, "CompositeExplicitAutograd")

# The tag keeps it out of Inductor's CUDA graphs, so that each call reads the value again.
_library.define(
    "to_gpu(Tensor scalar, Device device) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)
to_gpu = torch.ops._fused_act.to_gpu.default
_library.impl(to_gpu, devices.moved, "CompositeExplicitAutograd")
torch.library.register_fake(
    to_gpu, lambda scalar, device: torch.empty_like(scalar, device=device), lib=_library
)
