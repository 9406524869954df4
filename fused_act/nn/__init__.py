"""A layer for each op, and two MLPs. Where torch.nn has that layer, ours takes the same arguments.

Every layer also takes its op's options by keyword, and keeps them as attributes.
"""

from typing import TYPE_CHECKING, Any

import torch

from fused_act import activations
from fused_act.nn.mlps import MLP as MLP
from fused_act.nn.mlps import GatedMLP as GatedMLP
from fused_act.ops.definition import Op, find_op
from fused_act.ops.layer import Layer


class _Layer(Layer):
    """The op and its defaults live on the class, so a pickle holds only a name and options."""

    def __init_subclass__(cls, op: Op | None = None) -> None:
        super().__init_subclass__()
        if op is not None:
            cls._op, cls.__doc__ = op, cls.__doc__ or op.__doc__
            for name, option in op._signature.options.items():
                setattr(cls, name, option.default)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._keep(options)


class _OneInput(_Layer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._op(input, **self._options())


class _TwoInputs(_Layer):
    def forward(self, input: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        return self._op(input, up, **self._options())


class _InPlaceOption(_OneInput):
    def __init__(self, inplace: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.inplace = inplace

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._update(input) if self.inplace else super().forward(input)

    def _update(self, input: torch.Tensor) -> torch.Tensor:
        # The backward needs the values that are about to be overwritten.
        original = input.clone() if torch.is_grad_enabled() and input.requires_grad else input
        return input.copy_(super().forward(original))

    def extra_repr(self) -> str:
        return ", ".join(filter(None, ["inplace=True" * self.inplace, super().extra_repr()]))


class ReLU(_InPlaceOption, op=activations.relu):
    def _update(self, input: torch.Tensor) -> torch.Tensor:
        # Exact as it is, and it keeps the updated tensor itself, where the op would keep another.
        return input.relu_()


class SiLU(_InPlaceOption, op=activations.silu):
    pass


class Mish(_InPlaceOption, op=activations.mish):
    pass


class GELU(_OneInput, op=activations.gelu):
    def __init__(self, approximate: str = "none", **options: Any) -> None:
        super().__init__(approximate=approximate, **options)


class Softplus(_OneInput, op=activations.softplus):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0, **options: Any) -> None:
        super().__init__(beta=beta, threshold=threshold, **options)


class Softcap(_OneInput, op=activations.softcap):
    def __init__(self, cap: float, **options: Any) -> None:
        super().__init__(cap=cap, **options)


class GLU(_TwoInputs, op=activations.glu):
    """σ(gate)·up. Packed input is split along ``dim``, with the gate second as in torch.nn.GLU."""

    def __init__(self, dim: int = -1, **options: Any) -> None:
        super().__init__(**options)
        self.dim = dim

    def forward(self, input: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        if up is not None or self.dim == -1:
            return super().forward(input, up)
        # Not movedim, whose negative dimensions the TorchScript ONNX exporter gets wrong.
        return super().forward(input.transpose(self.dim, -1)).transpose(self.dim, -1)

    def _split_dim(self) -> int:
        return self.dim

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"dim={self.dim}", super().extra_repr()]))


_SPELLINGS = ("GELU", "GLU", "GeGLU", "LogAddExp", "OAI", "ReGLU", "ReLU", "SiLU", "SwiGLU")


def _layer_for(op: Op) -> str:
    """Makes the op's layer unless it is written out above, and returns the layer's name."""
    spellings = {word.lower(): word for word in _SPELLINGS}
    name = "".join(spellings.get(word, word.title()) for word in op.__name__.split("_"))
    if name not in globals():
        base = _TwoInputs if op._takes_up else _OneInput
        globals()[name] = type(name, (base,), {"__module__": __name__}, op=op)
    return name


if TYPE_CHECKING:

    def __getattr__(name: str) -> type[_Layer]: ...

else:
    __all__ = [_layer_for(find_op("fused_act", name)) for name in activations.__all__]
    __all__ += ["MLP", "GatedMLP"]
