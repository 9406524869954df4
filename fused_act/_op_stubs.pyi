# Generated from activations.py by `python -m tools.stubs`. Do not edit.
# Each op narrows the **options of Op's methods to its own.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Generator
from contextlib import contextmanager
from typing import Literal

from torch import Tensor, nn

from fused_act.ops.definition import Bound, Op

@contextmanager
def backend(name: Literal["auto", "triton", "cute", "cpp", "torch"]) -> Generator[None]:
    """Selects the back end of this thread's calls that name none, and of their backward passes.

    ``name`` is ``"auto"``, ``"triton"``, ``"cute"``, ``"cpp"`` or ``"torch"``. Any but ``"auto"``
    raises on a call that it cannot serve.
    """

class _SigmoidOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """The logistic function σ(x) = 1 / (1 + e⁻ˣ).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

sigmoid: _SigmoidOp
"""The logistic function σ(x) = 1 / (1 + e⁻ˣ)."""

class _TanhOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """The hyperbolic tangent.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

tanh: _TanhOp
"""The hyperbolic tangent."""

class _ReluOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """max(x, 0).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

relu: _ReluOp
"""max(x, 0)."""

class _ReluSqOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """max(x, 0)·x.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

relu_sq: _ReluSqOp
"""max(x, 0)·x."""

class _SiluOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """x·σ(x).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

silu: _SiluOp
"""x·σ(x)."""

class _GeluOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        approximate: Literal["none", "tanh"] = "none",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """x·Φ(x), or its tanh approximation.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        approximate: Literal["none", "tanh"] = "none",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        approximate: Literal["none", "tanh"] = "none",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

gelu: _GeluOp
"""x·Φ(x), or its tanh approximation."""

class _QuickGeluOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """x·σ(1.702x).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

quick_gelu: _QuickGeluOp
"""x·σ(1.702x)."""

class _SoftplusOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        beta: float = 1.0,
        threshold: float = 20.0,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """log(1 + exp(beta·x)) / beta, and x itself where beta·x > threshold.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        beta: float = 1.0,
        threshold: float = 20.0,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        beta: float = 1.0,
        threshold: float = 20.0,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

softplus: _SoftplusOp
"""log(1 + exp(beta·x)) / beta, and x itself where beta·x > threshold."""

class _MishOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """x·tanh(softplus x).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

mish: _MishOp
"""x·tanh(softplus x)."""

class _SoftcapOp(Op):
    def __call__(
        self,
        x: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        cap: float,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """cap·tanh(x / cap).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        cap: float,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        cap: float,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

softcap: _SoftcapOp
"""cap·tanh(x / cap)."""

class _LogaddexpOp(Op):
    def __call__(
        self,
        x: Tensor,
        up: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """log(eᵃ + eᵇ) of its two inputs.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

logaddexp: _LogaddexpOp
"""log(eᵃ + eᵇ) of its two inputs."""

class _SwigluOp(Op):
    def __call__(
        self,
        x: Tensor,
        up: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """silu(g)·u, with g = clamp(gate, max=limit) and u = clamp(up, −limit, limit).

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            layout: How a single input's last dimension is split into gate and up.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

swiglu: _SwigluOp
"""silu(g)·u, with g = clamp(gate, max=limit) and u = clamp(up, −limit, limit)."""

class _SwigluOaiOp(Op):
    def __call__(
        self,
        x: Tensor,
        up: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        alpha: float = 1.702,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """g·σ(alpha·g)·(u + 1), with g and u limited as in swiglu. gpt-oss uses limit=7.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            layout: How a single input's last dimension is split into gate and up.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        alpha: float = 1.702,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        alpha: float = 1.702,
        limit: float | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

swiglu_oai: _SwigluOaiOp
"""g·σ(alpha·g)·(u + 1), with g and u limited as in swiglu. gpt-oss uses limit=7."""

class _GegluOp(Op):
    def __call__(
        self,
        x: Tensor,
        up: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        approximate: Literal["none", "tanh"] = "tanh",
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """gelu(gate)·up.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            layout: How a single input's last dimension is split into gate and up.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        approximate: Literal["none", "tanh"] = "tanh",
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        approximate: Literal["none", "tanh"] = "tanh",
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

geglu: _GegluOp
"""gelu(gate)·up."""

class _RegluOp(Op):
    def __call__(
        self,
        x: Tensor,
        up: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """max(gate, 0)·up.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            layout: How a single input's last dimension is split into gate and up.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "gate_up",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

reglu: _RegluOp
"""max(gate, 0)·up."""

class _GluOp(Op):
    def __call__(
        self,
        x: Tensor,
        up: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "up_gate",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Tensor:
        """σ(gate)·up. Packed input has the gate second, as in torch.nn.functional.glu.

        Args:
            bias: Is added to a single or packed input before the activation.
            row_scale: Multiplies the result, with one value for each row.
            layout: How a single input's last dimension is split into gate and up.
            precision: "fast" uses the approximate instructions of NVIDIA GPUs.
            backend: None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".
        """
    def bind(
        self,
        *,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "up_gate",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> Bound:
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
    def module(
        self,
        *,
        layout: Literal["gate_up", "up_gate", "interleaved"] = "up_gate",
        precision: Literal["accurate", "fast"] = "accurate",
        backend: Literal["auto", "triton", "cute", "cpp", "torch"] | None = None,
    ) -> nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """

glu: _GluOp
"""σ(gate)·up. Packed input has the gate second, as in torch.nn.functional.glu."""
