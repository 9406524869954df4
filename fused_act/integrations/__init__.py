"""Connects every op to the other parts of PyTorch, and to the C++ registry."""

import functools
import importlib

from fused_act.integrations.inductor.private_ops import INDUCTOR
from fused_act.integrations.onnx import exporters
from fused_act.integrations.registry import mlp, pointwise
from fused_act.internals.optional import Integration
from fused_act.internals.pytorch import INDUCTOR_LOWERING
from fused_act.ops.checks import DTENSOR, DTENSOR_MODULE
from fused_act.ops.family import for_every_op


def _connect_after(theirs: str, ours: str, integration: Integration) -> None:
    """Their module takes seconds to import, so ours waits for whoever needs that."""

    def start(_module: object) -> None:
        connect = importlib.import_module(f"{__name__}.{ours}").connect
        for_every_op(functools.partial(integration.attempt, connect))

    integration.when_imported(theirs, start)


for _integration in (exporters, pointwise, mlp):
    for_every_op(_integration.connect)
_connect_after(DTENSOR_MODULE, "dtensor.shards", DTENSOR)
_connect_after(INDUCTOR_LOWERING, "inductor.decompositions", INDUCTOR)
_connect_after(
    "torch.utils.flop_counter",
    "flops",
    Integration("FlopCounterMode", "it leaves out its ops' matmuls"),
)
