"""Family."""

from collections.abc import Sequence
from typing import Any

import torch

from fused_act.backends.problems import Tensors


def _twin_name(name: str) -> str:
    return f"_{name.lstrip('_')}_learnable"


def with_twin(schema: str) -> tuple[str, str]:
    """The schema and its twin's. An overload instead would make the op ambiguous to ``opcheck``."""
    name, _, rest = schema.partition("(")
    tensors, _, options = rest.partition("*")
    # A list of tensors can have no default, and so neither can what comes before it.
    return (
        schema,
        f"{_twin_name(name)}({tensors.replace('=None', '')}Tensor[] learnable, *{options}",
    )


def call(name: str, *tensors: Any, learnable: Tensors = (), **options: Any) -> Any:
    """Calls the op of that name, or its twin, with a tensor or None for each of its own."""
    if not learnable:
        return getattr(torch.ops.fused_act, name).default(*tensors, **options)
    twin = getattr(torch.ops.fused_act, _twin_name(name)).default
    return twin(*tensors, list(learnable), **options)


def flattened(arguments: Sequence[Any]) -> Sequence[Any]:
    """A kernel's arguments, with the tensor parameters after all of the op's own tensors."""
    return (*arguments[:-1], *arguments[-1]) if isinstance(arguments[-1], list) else arguments
