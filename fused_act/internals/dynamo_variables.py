"""The real objects behind the variables of a function that Dynamo is tracing."""

from typing import Any

from fused_act.internals.optional import Integration
from fused_act.internals.pytorch import dynamo_translator

_VARIABLES = Integration("Dynamo's variables", "compiled experts need fa.patch to be fused")


def traced_object(variable: str) -> Any:
    """For a constant function, the object in its caller's variable. None if that cannot be read.

    As that function's argument, a module would tie the graph to one instance.
    """
    translator = dynamo_translator()
    return translator and _VARIABLES.attempt(_read, translator, variable)


def _read(translator: Any, variable: str) -> Any:
    return translator.output.current_tx.symbolic_locals[variable].realize().value
