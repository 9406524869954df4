"""Fused activation operators for PyTorch.

The public interface is what this module exports, ``fused_act.nn`` and ``torch.ops.fused_act``.
"""

import sys as _sys
from typing import TYPE_CHECKING

from fused_act import activations as _activations
from fused_act import compiler as _compiler  # noqa: F401
from fused_act import integrations as _integrations  # noqa: F401
from fused_act import nn as nn
from fused_act.functional import act_quant as act_quant
from fused_act.functional import grouped_mlp as grouped_mlp
from fused_act.functional import linear_act as linear_act
from fused_act.functional import mlp as mlp
from fused_act.functional import moe as moe
from fused_act.measuring.comparing import compare as compare
from fused_act.ops.definition import define as define
from fused_act.ops.mlp import released as _released  # noqa: F401
from fused_act.ops.mlp.operands import LoRA as LoRA
from fused_act.ops.mlp.quantized_weight import QuantizedWeight as QuantizedWeight
from fused_act.ops.mlp.recipe import FP8Recipe as FP8Recipe
from fused_act.ops.names import Activation as Activation
from fused_act.patching import Report as Report
from fused_act.patching import patch as patch
from fused_act.patching import unpatch as unpatch

__version__ = "0.10.0"

# A pickle names the module of a function or class. Those of 0.5.0 name these four.
for _name in ("linear", "quantize", "backends.choice", "patching.report"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]

if TYPE_CHECKING:
    from fused_act._op_stubs import *  # noqa: F403
else:
    from fused_act.activations import *  # noqa: F403
    from fused_act.backends.select import backend as backend

    __all__ = ["act_quant", "backend", "define", "linear_act", "mlp", "nn", "patch", "unpatch"]
    __all__ += ["Activation", "FP8Recipe", "LoRA", "QuantizedWeight", "Report"]
    __all__ += ["compare", "grouped_mlp", "moe"]
    __all__ += _activations.__all__
    for _public in (
        act_quant,
        backend,
        grouped_mlp,
        linear_act,
        mlp,
        moe,
        FP8Recipe,
        LoRA,
        QuantizedWeight,
        Report,
    ):
        _public.__module__ = __name__
