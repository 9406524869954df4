"""An op as an ``nn.Module``, whose attributes are the op's parameters and options."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from fused_act.ops.pointwise.signature import Signature


class _CallableOp(Protocol):
    __name__: str
    _signature: Signature

    def __call__(self, x: Tensor, up: Tensor | None = None, **options: Any) -> Tensor: ...


class Layer(nn.Module):
    _op: _CallableOp

    def _set_options(self, options: Mapping[str, Any]) -> None:
        signature = self._op._signature
        signature.check_options(options)
        for name, value in options.items():
            if name not in signature.options and name not in signature.learnable:
                raise TypeError(f"{self._get_name()} has no option {name!r}.")
            if isinstance(value, Tensor) and not isinstance(value, (nn.Parameter, nn.Buffer)):
                value = nn.Parameter(value.detach().clone())
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        """Leaves out those that equal the op's defaults, since each one makes a call slower."""
        signature, options = self._op._signature, {}
        for name, option in signature.options.items():
            if (value := getattr(self, name, option.default)) != option.default:
                options[name] = value
        for name in signature.learnable:
            options[name] = getattr(self, name, None)
        return options

    def _split_dim(self) -> int:
        return -1

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={tuple(value.shape) if isinstance(value, Tensor) else value!r}"
            for name, value in self._options().items()
        )


class OpLayer(Layer):
    """What ``op.module()`` returns. Pickles refer to it, so it keeps its name and place."""

    def __init__(self, op: _CallableOp, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._op = op
        own = op._signature.formula.parameters
        for parameter in own:
            if hasattr(self, parameter.name):
                raise ValueError(
                    f"{op.__name__}: every nn.Module has an attribute {parameter.name!r}. "
                    "Rename that parameter."
                )
        self._set_options(
            {p.name: p.default for p in own if p.name in options or not p.required} | dict(options)
        )

    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor:
        return self._op(input, up, **self._options())

    def _get_name(self) -> str:
        return self._op.__name__
