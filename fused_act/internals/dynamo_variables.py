"""The real objects behind the variables of a function that Dynamo is tracing."""

from typing import Any

from fused_act.internals.optional import Integration
from fused_act.internals.pytorch import _dynamo_translator

_VARIABLES = Integration("Dynamo's variables", "compiled experts need fa.patch to be fused")


def traced_object(variable: str) -> Any:
    """For a constant function, the object in its caller's variable. None if that cannot be read.

    As that function's argument, a module would tie the graph to one instance.
    """
    return _VARIABLES.attempt(_read, variable)


def _read(variable: str) -> Any:
    return _dynamo_translator().output.current_tx.symbolic_locals[variable].realize().value
