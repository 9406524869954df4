"""An op as an ``nn.Module``, which keeps the op's parameters and options as attributes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.ops.definition import Bound, Op


class Layer(nn.Module):
    _op: Op

    def _keep(self, options: Mapping[str, Any]) -> None:
        signature = self._op._signature
        signature.check_options(options)
        for name, value in options.items():
            if name not in signature.options and name not in signature.learnable:
                raise TypeError(f"{self._get_name()} has no option {name!r}.")
            if isinstance(value, Tensor) and not isinstance(value, (nn.Parameter, nn.Buffer)):
                value = nn.Parameter(value.detach().clone())
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        """Those that differ from the op's defaults: each one passed makes a call slower."""
        signature, options = self._op._signature, {}
        for name, option in signature.options.items():
            if (value := getattr(self, name, option.default)) != option.default:
                options[name] = value
        for name in signature.learnable:
            options[name] = getattr(self, name, None)
        return options

    def _bound(self) -> Bound:
        """What the layer means as ``activation=``."""
        own_forward = not type(self).forward.__module__.startswith("fused_act.")
        if own_forward or self._split_dim() != -1:
            raise ValueError(
                f"{self._get_name()} cannot be fused with a product: it has its own forward, or "
                "splits a dimension other than the last."
            )
        options = self._options()
        if "layout" in self.__dict__:  # even if it is the op's default, which is not a product's
            options["layout"] = self.__dict__["layout"]
        return Bound(self._op, options)

    def _split_dim(self) -> int:
        return -1

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={tuple(value.shape) if isinstance(value, Tensor) else value!r}"
            for name, value in self._options().items()
        )


class OpLayer(Layer):
    """What ``op.module()`` returns. Pickles refer to it, so it keeps its name and place."""

    def __init__(self, op: Op, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._op = op
        own = op._signature.formula.parameters
        for parameter in own:
            if hasattr(self, parameter.name):
                raise ValueError(
                    f"{op.__name__}: every nn.Module has an attribute {parameter.name!r}. "
                    "Rename that parameter."
                )
        self._keep(
            {p.name: p.default for p in own if p.name in options or not p.required} | dict(options)
        )

    def forward(self, input: Tensor, up: Tensor | None = None) -> torch.Tensor:
        return self._op(input, up, **self._options())

    def _get_name(self) -> str:
        return self._op.__name__
