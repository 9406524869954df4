"""``python -m fused_act``: lists the back ends, then checks and times SwiGLU and its MLP."""

import argparse
import functools
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch

import fused_act as fa
from fused_act.backends import registry
from fused_act.backends.select import BACKEND_NAMES, ambient_backend, has_kernels, why_unavailable

_Activation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _eager(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


def _step(activation: _Activation, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """The value and both gradients, from gate, up and the incoming gradient."""
    gate, up = (tensor.detach().requires_grad_() for tensor in tensors[:2])
    value = activation(gate, up)
    return [value.detach(), *torch.autograd.grad(value, (gate, up), tensors[2])]


def _worst_ulps(activation: _Activation, tensors: list[torch.Tensor]) -> float:
    gate, up, grad = (tensor.cpu().double() for tensor in tensors)
    allowances: list[torch.Tensor | float] = [1e-30, 1e-6 * (grad * up).abs(), 1e-30]
    exact_results = _step(_eager, gate, up, grad)
    errors = []
    for result, exact, free in zip(_step(activation, *tensors), exact_results, allowances):
        ulp = (
            torch.exp2(exact.abs().clamp(min=1e-38).log2().floor()) * torch.finfo(result.dtype).eps
        )
        errors.append((((result.cpu().double() - exact).abs() - free) / ulp).max())
    return float(torch.stack(errors).max())


def _milliseconds(step: Callable[[], Sequence[torch.Tensor]]) -> float:
    times, steps = [], 10
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(steps):
            results = step()
        results[-1][0, 0].item()  # waits for the device
        times.append((time.perf_counter() - start) / steps)
    return 1e3 * statistics.median(times)


def _mlp_is_as_exact_as_eager(device: torch.device) -> bool:
    # On a CPU, wide matmuls would hide all else, and so would bfloat16's, which many emulate.
    tokens, hidden, intermediate = (16384, 2048, 8192) if device.type == "cuda" else (2048, 64, 256)
    dtype, wider = ("float32", "float64") if device.type == "cpu" else ("bfloat16", "float32")
    print(f"\nIts MLP, {dtype}, {tokens} tokens, {hidden} -> {intermediate} -> {hidden}")
    layer = fa.nn.GatedMLP(hidden, intermediate, device=device, dtype=getattr(torch, dtype))
    x, grad = torch.randn(2, tokens, hidden, device=device, dtype=getattr(torch, dtype))

    def unfused(x: torch.Tensor) -> torch.Tensor:
        gate, up, down = (weight.to(x.dtype) for weight in layer.parameters())
        return _eager(x @ gate.T, x @ up.T) @ down.T

    def step(function: Callable[..., torch.Tensor], x: torch.Tensor) -> Sequence[torch.Tensor]:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), [x, *layer.parameters()], grad.to(x.dtype))

    exact, errors = step(unfused, x.to(getattr(torch, wider)))[0], []
    for label, function in (("fused_act", layer), ("eager", unfused)):
        errors.append(float((step(function, x)[0] - exact).norm() / exact.norm()))
        time_taken = _milliseconds(functools.partial(step, function, x))
        print(
            f"  {label:10}{time_taken:8.3f} ms, input gradient within {errors[-1]:.1e} of {wider}"
        )
    return errors[0] <= 2 * errors[1]


def _demo() -> int:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else device.type
    print(f"fused_act {fa.__version__}, torch {torch.__version__}, on {name}\n")
    print(f"Back ends (selected: {ambient_backend()})")
    for backend in BACKEND_NAMES[1:]:
        reason = why_unavailable(backend, device)
        print(f"  {backend:7}{f'missing: {reason}' if reason else 'available'}")
    reason = registry.load().why_inactive
    print(f"\nNative registry: {f'inactive, because {reason}' if reason else 'active'}")

    shape = (8192, 14336) if on_gpu else (512, 4096)
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device).mul_(scale).bfloat16() for scale in (4, 4, 1e-4)]
    sample = [tensor[:64] for tensor in tensors]
    print(f"\nSwiGLU forward and backward, bfloat16, {shape[0]} x {shape[1]}")
    errors = {}
    for label, activation in (("fused_act", fa.swiglu), ("eager", _eager)):
        errors[label] = _worst_ulps(activation, sample)
        time_taken = _milliseconds(functools.partial(_step, activation, *tensors))
        print(f"  {label:10}{time_taken:8.3f} ms, within {errors[label]:.2f} ulp of float64")
    passed = _mlp_is_as_exact_as_eager(device) and errors["fused_act"] <= 1
    if not has_kernels(device):
        print(f"\nWithout a kernel on {device.type}, the ops run unfused: as exact, but not fast.")
    print("\nOK" if passed else "\nFAILED: fused_act is less exact than it promises")
    return 0 if passed else 1


def _build() -> int:
    print(f"Building the native registry for torch {torch.__version__}, once, in about a minute.")
    # By default this signal ends Python at once, which would leave the unfinished files.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        print(f"It is at {registry.build()}")
    except (OSError, RuntimeError, ImportError, subprocess.SubprocessError) as error:
        sys.exit(
            f"{error}\n\nThe build failed. It needs a C++ compiler (CXX), Python's headers, and a "
            "cache that it can write to (FUSED_ACT_CACHE_DIR). fused_act also works without it."
        )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fused_act", description=__doc__)
    parser.add_argument(
        "command", nargs="?", choices=["build"], help="instead, compile the optional C++ registry"
    )
    return _build() if parser.parse_args().command else _demo()


if __name__ == "__main__":
    sys.exit(main())
