# Generated from activations.py by `python -m tools.stubs`. Do not edit.

from typing import Literal

from torch import Tensor

from fused_act.ops.layer import Layer

class Sigmoid(Layer):
    """The logistic function σ(x) = 1 / (1 + e⁻ˣ).

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class Tanh(Layer):
    """The hyperbolic tangent.

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class ReLU(Layer):
    """max(x, 0).

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    inplace: bool
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        inplace: bool = False,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class ReLUSq(Layer):
    """max(x, 0)·x.

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class SiLU(Layer):
    """x·σ(x).

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    inplace: bool
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        inplace: bool = False,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class GELU(Layer):
    """x·Φ(x), or its tanh approximation.

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    approximate: Literal["none", "tanh"]
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        approximate: Literal["none", "tanh"] = "none",
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class QuickGELU(Layer):
    """x·σ(1.702x).

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class Softplus(Layer):
    """log(1 + exp(beta·x)) / beta, and x itself where beta·x > threshold.

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    beta: float
    threshold: float
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        beta: float = 1.0,
        threshold: float = 20.0,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class Mish(Layer):
    """x·tanh(softplus x).

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    inplace: bool
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        inplace: bool = False,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class Softcap(Layer):
    """cap·tanh(x / cap).

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    cap: float
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        cap: float,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor) -> Tensor: ...

class LogAddExp(Layer):
    """log(eᵃ + eᵇ) of its two inputs.

    Args:
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor: ...

class SwiGLU(Layer):
    """silu(g)·u, with g = clamp(gate, max=limit) and u = clamp(up, −limit, limit).

    Args:
        layout: How a single input's last dimension is split into gate and up.
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    limit: float | None
    layout: Literal["gate_up", "up_gate", "interleaved"]
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor: ...

class SwiGLUOAI(Layer):
    """g·σ(alpha·g)·(u + 1), with g and u limited as in swiglu. gpt-oss uses limit=7.

    Args:
        layout: How a single input's last dimension is split into gate and up.
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    alpha: float
    limit: float | None
    layout: Literal["gate_up", "up_gate", "interleaved"]
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        alpha: float = 1.702,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor: ...

class GeGLU(Layer):
    """gelu(gate)·up.

    Args:
        layout: How a single input's last dimension is split into gate and up.
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    approximate: Literal["none", "tanh"]
    layout: Literal["gate_up", "up_gate", "interleaved"]
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        approximate: Literal["none", "tanh"] = "tanh",
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor: ...

class ReGLU(Layer):
    """max(gate, 0)·up.

    Args:
        layout: How a single input's last dimension is split into gate and up.
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    layout: Literal["gate_up", "up_gate", "interleaved"]
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        *,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor: ...

class GLU(Layer):
    """σ(gate)·up. Packed input is split along ``dim``, with the gate second as in torch.nn.GLU.

    Args:
        layout: How a single input's last dimension is split into gate and up.
        precision: "fast" uses the approximate instructions of NVIDIA GPUs.
        backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
    """

    dim: int
    layout: Literal["gate_up", "up_gate", "interleaved"]
    precision: Literal["accurate", "fast"]
    backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None
    def __init__(
        self,
        dim: int = -1,
        *,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "up_gate",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> None: ...
    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor: ...
