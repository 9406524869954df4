"""A mixture of experts' inputs in each form, and the float32 results that judge a contender."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_STACKS = ("w_in", "w_out")
_TOLERANCE = 0.02  # bfloat16's roundings alone come to a quarter of this


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


@dataclasses.dataclass(frozen=True)
class Inputs:
    x: Tensor
    ids: Tensor
    weights: Tensor
    w_in: Tensor
    w_out: Tensor
    grad: Tensor
    interleaved: bool = False

    def leaves(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("x", "weights", *_STACKS)}


def normal(device: str | torch.device, *shape: int, spread: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=spread)


def _routed_tokens(shape: Shape, device: str | torch.device) -> dict[str, Tensor]:
    logits, ids = torch.randn(shape.tokens, shape.experts, device=device).topk(shape.top_k)
    x, grad = (normal(device, shape.tokens, shape.hidden) for _ in range(2))
    weights = logits.softmax(-1).to(x.dtype)
    return {"x": x.requires_grad_(), "ids": ids, "weights": weights.requires_grad_(), "grad": grad}


def plain(shape: Shape, device: str) -> Inputs:
    """SwiGLU with transformers' weights: the gate's rows, then the up's."""
    torch.manual_seed(0)
    _, hidden, intermediate, experts, _ = shape
    w_in = normal(device, experts, 2 * intermediate, hidden, spread=hidden**-0.5)
    w_out = normal(device, experts, hidden, intermediate, spread=intermediate**-0.5)
    tokens = _routed_tokens(shape, device)
    return Inputs(**tokens, w_in=w_in.requires_grad_(), w_out=w_out.requires_grad_())


def interleaved(inputs: Inputs) -> Inputs:
    w_in = torch.stack(inputs.w_in.detach().chunk(2, 1), 2).flatten(1, 2)
    return dataclasses.replace(inputs, w_in=w_in.requires_grad_(), interleaved=True)


def decode_steps(shape: Shape, device: str, count: int) -> list[Inputs]:
    """Calls that share their weights, but not their routing, so that none finds its own in L2."""
    first = plain(shape, device)
    calls = [_routed_tokens(shape, device) for _ in range(count)]
    if shape.tokens == 1:  # so few experts would fit there, if chance chose them twice in a row
        for call, ids in zip(calls, torch.randperm(shape.experts).split(shape.top_k)):
            call["ids"] = ids[None].to(device)
    return [dataclasses.replace(first, **call) for call in calls]


def _expert(inputs: Inputs, own: Mapping[str, Tensor]) -> Tensor:
    both = F.linear(own["x"], own["w_in"])
    gate, up = (both[:, ::2], both[:, 1::2]) if inputs.interleaved else both.chunk(2, 1)
    return own["weights"][:, None] * F.linear(F.silu(gate) * up, own["w_out"])


def reference(inputs: Inputs) -> dict[str, Tensor]:
    """The value and the gradients. Of a stack's, it keeps the last expert that has a token."""
    leaves = inputs.leaves()
    exact = {name: torch.zeros_like(leaves[name], dtype=torch.float32) for name in ("x", "weights")}
    exact["value"] = torch.zeros_like(exact["x"])
    for expert in inputs.ids.unique().tolist():
        tokens, choices = (inputs.ids == expert).nonzero(as_tuple=True)
        places = {"x": tokens, "weights": (tokens, choices)}
        own = {
            name: tensor.detach()[places.get(name, expert)].float().requires_grad_()
            for name, tensor in leaves.items()
        }
        value = _expert(inputs, own)
        value.backward(inputs.grad[tokens].float())
        exact["value"].index_add_(0, tokens, value.detach())
        exact["x"].index_add_(0, tokens, own["x"].grad)
        exact["weights"][tokens, choices] = own["weights"].grad
        exact |= {name: own[name].grad for name in _STACKS}
    return exact


def check(inputs: Inputs, results: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> None:
    for name, result in results.items():
        part = result[inputs.ids.max()] if name in _STACKS else result
        error = float((part.detach() - exact[name]).norm() / exact[name].norm())
        if not error < _TOLERANCE:
            raise ValueError(f"wrong {name}, with a relative error of {error:.3g}")
