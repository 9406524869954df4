"""Connects every op to the other parts of PyTorch, and to the C++ registry."""

from fused_act.integrations import flops
from fused_act.integrations.dtensor import hook
from fused_act.integrations.inductor import decompositions
from fused_act.integrations.onnx import exporters
from fused_act.integrations.registry import mlp, pointwise
from fused_act.ops.family import for_every_op

for _integration in (exporters, hook, decompositions, flops, pointwise, mlp):
    for_every_op(_integration.connect)
