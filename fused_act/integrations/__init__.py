"""Connects every op to the other parts of PyTorch, and to the C++ registry."""

from fused_act.integrations import flops, registry_experts, registry_gemms, registry_kernels
from fused_act.integrations.dtensor import hook
from fused_act.integrations.inductor import decompositions
from fused_act.integrations.onnx import exporters
from fused_act.ops.family import for_every_op

_REGISTRY = registry_kernels, registry_gemms, registry_experts
for _integration in (exporters, hook, decompositions, flops, *_REGISTRY):
    for_every_op(_integration.connect)
