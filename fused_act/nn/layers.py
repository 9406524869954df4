"""A layer for each op. Only those with positional arguments are written out."""

import inspect
from typing import Any

import torch

from fused_act import activations
from fused_act.ops.definition import Op
from fused_act.ops.layer import Layer


class _BuiltInLayer(Layer):
    """The op and its defaults live on the class, so a pickle holds only a name and options."""

    def __init_subclass__(cls, op: Op | None = None) -> None:
        super().__init_subclass__()
        if op is not None:
            cls._op, cls.__module__ = op, "fused_act.nn"  # the name that pickles hold
            cls.__doc__ = cls.__doc__ or op._signature.formula.function.__doc__
            for name, option in op._signature.options.items():
                setattr(cls, name, option.default)
            _declare_options(cls, op)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._set_options(options)


def _declare_options(cls: Any, op: Op) -> None:
    """Wraps ``__init__`` so that its signature has the op's options in place of ``**options``."""
    inherited = cls.__init__

    def __init__(self: _BuiltInLayer, *arguments: Any, **options: Any) -> None:
        inherited(self, *arguments, **options)

    *written, _ = inspect.signature(inherited).parameters.values()
    keywords = {name: op.__signature__.parameters[name] for name in op._signature.options}
    positional = [keywords.pop(p.name, p).replace(kind=p.kind) for p in written]
    cls.__init__ = __init__
    cls.__init__.__signature__ = inspect.Signature([*positional, *keywords.values()])


class _OneInput(_BuiltInLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._op(input, **self._options())


class _TwoInputs(_BuiltInLayer):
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
        # This is exact, and autograd saves the updated tensor where the op would save a copy.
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
        globals()[name] = type(name, (base,), {}, op=op)
    return name


__all__ = [_layer_for(getattr(activations, name)) for name in activations.__all__]
