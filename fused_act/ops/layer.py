"""An op as an ``nn.Module``, whose attributes are the op's parameters and options."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fused_act.ops.pointwise.signature import Signature


class _CallableOp(Protocol):
    __name__: str
    _signature: Signature

    def __call__(self, x: Tensor, up: Tensor | None = None, **options: Any) -> Tensor: ...


def _placed_like(tensor: Tensor, value: Tensor) -> Tensor:
    """FSDP2 shards a parameter before it is initialised. Each rank takes its own part."""
    if not hasattr(tensor, "placements") or hasattr(value, "placements"):
        return value
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(tensor, DTensor)
    return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)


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
        self._keep_initial_values(options)

    def _keep_initial_values(self, given: Mapping[str, object]) -> None:
        """Copies them to the CPU, where neither ``to_empty`` nor the state_dict sees them."""
        self._initial_values = {
            name: value.detach().to("cpu", copy=True)
            for name, value in given.items()
            if isinstance(value, Tensor) and not value.is_meta
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_initial_values" not in state:  # pickled by 0.9.0 or earlier
            self._keep_initial_values(self._options())

    def reset_parameters(self) -> None:
        """Restores the values of the tensors that the layer was given."""
        for name in self._op._signature.learnable:
            tensor = getattr(self, name, None)
            if tensor is None or tensor.is_meta:
                continue
            if (value := self._initial_values.get(name)) is None:
                raise RuntimeError(
                    f"{self._get_name()} cannot reset {name}, since it was constructed without its "
                    f"values. Under torch.device('meta'), make {name} with device='cpu'."
                )
            with torch.no_grad():
                tensor.copy_(_placed_like(tensor, value))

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
