"""Sends calls on DTensors to our rules, without importing DTensor, which takes seconds.

The rules replace DTensor's dispatch instead of adding a strategy to it. A strategy's choice would
be cached under the op's name, which outlives a definition.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from fused_act.integrations.dtensor.axes import Describe
from fused_act.internals import pytorch
from fused_act.internals.optional import Integration
from fused_act.ops.pointwise.calls import Arguments

_MODULE = "torch.distributed.tensor"
_DTENSOR = Integration("DTensor", "its ops take plain tensors only")
# A library's rules last as long as it does.
_libraries: list[torch.library.Library] = []
_DTENSOR.on_failure(_libraries.clear)

_Rule = Callable[[pytorch.OpOverload, Sequence[Any], Mapping[str, Any]], Any]


def any_dtensor(tensors: Arguments) -> bool:
    module = sys.modules.get(_MODULE) if _DTENSOR.active else None
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


def register(name: str, rule: _Rule) -> None:
    """The rule belongs to the name, and so it also serves an op that is defined again."""

    @pytorch.hidden_from_dynamo
    def dispatch(_kind: type, op: Any, _types: Any, arguments: Any, options: Any) -> Any:
        return rule(op, arguments, options)

    def add_rule(module: ModuleType) -> None:
        importlib.import_module("fused_act.integrations.dtensor.shards")  # fails now, not in a call
        _libraries.append(torch.library.Library(name.partition("::")[0], "FRAGMENT"))
        torch.library.register_torch_dispatch(name, module.DTensor, dispatch, lib=_libraries[-1])

    _DTENSOR.when_imported(_MODULE, add_rule)


def register_on_shards(name: str, describe: Describe) -> None:
    """For an op that each rank can run on its own part of the value."""

    def rule(op: pytorch.OpOverload, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        from fused_act.integrations.dtensor.shards import run

        return run(op, describe, arguments, options)

    register(name, rule)
