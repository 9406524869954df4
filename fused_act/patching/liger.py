"""Keeps Liger from replacing a fused block's forward, as Trainer would have it do in ``train``."""

from torch import nn

from fused_act.internals import huggingface, peft
from fused_act.internals.optional import Integration
from fused_act.nn.fp8_layers import PLAN

_LIGER = Integration("Liger", "use_liger_kernel=True may replace the MLPs that fa.patch has fused")


def _is_fused(module: object) -> bool:
    return isinstance(module, nn.Module) and PLAN in vars(peft.unwrapped(module)[1])


_LIGER.when_imported(
    huggingface.LIGER_MODULE, lambda module: huggingface.exempt_from_liger(module, _is_fused)
)
