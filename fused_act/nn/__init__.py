"""A layer for each op, two MLPs, and the experts of a mixture.

Where torch.nn has that layer, ours takes the same arguments. Every layer also takes its op's
options by keyword, and stores them as attributes.
"""

from typing import TYPE_CHECKING

from fused_act.nn.experts_layer import Experts as Experts
from fused_act.nn.mlps import MLP as MLP
from fused_act.nn.mlps import GatedMLP as GatedMLP

if TYPE_CHECKING:
    from fused_act.nn._layer_stubs import *  # noqa: F403
else:
    from fused_act.nn.layers import *  # noqa: F403

    __all__ = [name for name, value in globals().items() if isinstance(value, type)]
