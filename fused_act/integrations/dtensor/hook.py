"""Sends calls on DTensors to our rules, without importing DTensor, which takes seconds.

The rules replace DTensor's dispatch instead of adding a strategy to it. A strategy's choice would
be cached under the op's name, which outlives a definition.
"""

from types import ModuleType
from typing import Any

import torch

from fused_act.internals import pytorch
from fused_act.ops.checks import DTENSOR, DTENSOR_MODULE
from fused_act.ops.family import LibraryOp

# A library's rules last as long as it does. They belong to names, and so outlast a redefinition.
_libraries: dict[LibraryOp[Any], torch.library.Library] = {}
DTENSOR.on_failure(_libraries.clear)


def connect(op: LibraryOp[Any]) -> None:
    def add_rule(module: ModuleType) -> None:
        from fused_act.integrations.dtensor import shards

        @pytorch.hidden_from_dynamo
        def rule(_kind: type, _op: Any, _types: Any, arguments: Any, options: Any) -> Any:
            if op.has_matmul:  # in inference mode, which skips the kernel for autograd
                return op.composite_kernel(*arguments, **options)
            return op.returned(shards.run(op, op.flatten(arguments), options))

        if op not in _libraries:
            library = _libraries[op] = torch.library.Library(op.library.ns, "FRAGMENT")
            for overload in op.overloads:
                torch.library.register_torch_dispatch(overload, module.DTensor, rule, lib=library)

    DTENSOR.when_imported(DTENSOR_MODULE, add_rule)
