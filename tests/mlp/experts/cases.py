"""Mixtures of experts to test with, and their float64 reference, which bounds each error."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from tests.mlp.dense import mlps
from tests.support import learnable
from tests.support.environment import HAS_GPU
from tests.support.oracle import packed, random

OPS = ["moe", "grouped_mlp"]
each_op = pytest.mark.parametrize("op", OPS)
BIASES = ("b", "b_out")
COUNTS = (5, 0, 11, 2)


def on_each_backend(*, interpreted, in_aten=True, **axes):
    """Parametrizes over the back ends and every combination of the axes.

    Triton's interpreter is slow, so it takes only that many values of the first axis, each with
    the first value of the others.
    """
    first, *others = map(list, axes.values())
    cases = [*itertools.product(first, *others)]
    few = [*itertools.product(first[:interpreted], *(values[:1] for values in others))]
    chosen = {
        "torch": cases * in_aten,
        "triton": cases if HAS_GPU else few,
        "cute": cases * HAS_GPU,
    }
    rows = [(backend, *case) for backend, each in chosen.items() for case in each]
    return pytest.mark.parametrize(
        ("backend", *axes), rows, indirect=["backend"], ids=lambda v: getattr(v, "__name__", str(v))
    )


@fa.define
def experts_own_gate(gate, up, *, gain=1.0):
    return gain * torch.sin(gate) * up.clamp(min=-2.01)


def _clamped(gate, up):
    gate, up = gate.clamp(max=3), up.clamp(-3, 3)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


class Kind(NamedTuple):
    activation: object
    formula: Callable
    arity: int
    learnable: tuple = ()  # the first has a value for each feature, and the second just one


KINDS = {
    "swiglu": Kind("swiglu", lambda gate, up: F.silu(gate) * up, 2),
    "clamped": Kind(fa.swiglu_oai.bind(limit=3.0), _clamped, 2),
    "ungated": Kind("relu2", lambda x: F.relu(x) ** 2, 1),
    "saves output": Kind(fa.tanh, torch.tanh, 1),
    "own": Kind(experts_own_gate.bind(gain=0.5), lambda g, u: g.sin() * u.clamp(min=-2.01) / 2, 2),
    "learnable": Kind(learnable.mixed, learnable.unfused(learnable.mixed), 2, ("alpha", "beta")),
    "snake": Kind(learnable.snake, learnable.unfused(learnable.snake), 1, ("alpha",)),
    "geglu": Kind("geglu", lambda gate, up: F.gelu(gate, approximate="tanh") * up, 2),
    "torch's": Kind(torch.nn.GELU(), F.gelu, 1),
    "relu": Kind("relu", F.relu, 1),
    "identity": Kind(None, torch.clone, 1),
}


def transposed(tensors, names=("w", "w_up", "w_out")):
    """The same weights, stored as (E, in, out)."""
    return {name: t.mT.contiguous().mT if name in names else t for name, t in tensors.items()}


def step(function, tensors, grad, frozen=()):
    return mlps.step(function, tensors, grad, (*frozen, "routing"))


def trainable(tensors, frozen=()):
    frozen = (*frozen, "routing")
    return {name: t.detach().requires_grad_(name not in frozen) for name, t in tensors.items()}


def gradient_for(tensors):
    x, outputs = tensors["x"], tensors["w_out"].shape[1]
    return random((*x.shape[:-1], outputs), x.device, x.dtype, 1.0)


def assert_same_bits(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def _epsilon(dtype):
    """For the wide dtypes, the order of a sum matters more than any one rounding."""
    return {torch.float32: 4e-6, torch.float64: 1e-13}.get(dtype) or torch.finfo(dtype).eps


@dataclasses.dataclass
class Total:
    """A float64 sum, and the sum of the squares of whatever is rounded on the way to it."""

    value: torch.Tensor
    squares: torch.Tensor

    def add(self, index, value, squares):
        self.value.index_put_((index,), value, accumulate=True)
        self.squares.index_put_((index,), squares, accumulate=True)

    def admits(self, result, dtype):
        """Each element within some seven standard deviations, and a sum of nothing exactly 0."""
        last = _epsilon(result.dtype) * (self.value.abs() + torch.finfo(result.dtype).tiny)
        allowed = (2.5 * _epsilon(dtype) * self.squares.sqrt() + last) * (self.squares > 0)
        return (result.reshape(self.value.shape) - self.value).abs() <= allowed


@dataclasses.dataclass
class Mixture:
    """Either op as a function of a dict of tensors.

    "routing" is the ids or the offsets, and "scale" is the router's weights or the rows' scales.
    """

    op: str = "moe"
    kind: str = "swiglu"
    form: str = "gate_up"
    recompute: bool = False

    def __repr__(self):
        return "-".join([self.op, self.kind, self.form, *["recompute"] * self.recompute])

    @property
    def suffixes(self):
        return ["", "_up"] if KINDS[self.kind].arity == 2 and self.form == "pair" else [""]

    def routing(self, counts, unused, top_k):
        """Each expert gets that many rows, and at least `unused` go to none."""
        counts = torch.as_tensor(counts)
        if self.op == "grouped_mlp":
            return counts.cumsum(0, dtype=torch.int32), (int(counts.sum()) + unused,)
        ids = torch.arange(len(counts)).repeat_interleave(counts)
        unused += -(len(ids) + unused) % top_k
        ids = torch.cat([ids, torch.tensor([-1, len(counts)]).repeat(unused)[:unused]])
        return ids[torch.randperm(len(ids))].view(-1, top_k), (len(ids) // top_k, top_k)

    def tensors(
        self,
        device,
        dtype=torch.bfloat16,
        counts=COUNTS,
        sizes=(24, 40, 32),
        *,
        unused=0,
        top_k=2,
        biases=BIASES,
    ):
        """`sizes` are the features of x, of the activation and of the result.

        The first GEMM adds up exactly in any order, so every path meets a kink on the same side.
        Its results have a spread of about 3.
        """
        (k, n, outputs), experts, kind = sizes, len(counts), KINDS[self.kind]
        routing, slots = self.routing(counts, unused, top_k)

        def coarse(scale, *shape):
            return random(shape, device, torch.float32, 64 * scale).round().div(64).to(dtype)

        t = {"x": coarse(1, slots[0], k), "routing": routing.to(device)}
        t["scale"] = torch.empty(slots, device=device).uniform_(0.25, 1).to(dtype)
        rows = n * kind.arity // len(self.suffixes)
        for suffix in self.suffixes:
            t["w" + suffix] = coarse(3 / max(k, 1) ** 0.5, experts, rows, k)
            t |= {"b" + suffix: coarse(1, experts, rows)} if "b" in biases else {}
        t["w_out"] = random((experts, outputs, n), device, dtype, 1 / max(n, 1) ** 0.5)
        t |= {"b_out": random((experts, outputs), device, dtype, 1.0)} if "b_out" in biases else {}
        shapes = zip(kind.learnable, [(n,), ()])
        return t | {name: torch.rand(shape, device=device).add(0.5) for name, shape in shapes}

    def terms(self, t):
        return {}

    def ours(self, t):
        kind = KINDS[self.kind]
        activation = kind.activation
        if kind.learnable:
            activation = activation.bind(**{name: t[name] for name in kind.learnable})
        w_in, b_in = t["w"], t.get("b")
        options = {"activation": activation, "recompute": self.recompute, **self.terms(t)}
        if "w_up" in t:
            w_in, b_in = (w_in, t["w_up"]), (b_in, t["b_up"]) if "b_up" in t else None
        elif kind.arity == 2:
            options["layout"] = self.form
        layers = w_in, t["w_out"], b_in, t.get("b_out")
        if self.op == "moe":
            return fa.moe(t["x"], t["routing"], t["scale"], *layers, **options)
        return fa.grouped_mlp(t["x"], t["routing"], *layers, row_scale=t.get("scale"), **options)

    def slots(self, t):
        """The experts of each token, and their weights."""
        ids = t["routing"].long()
        if self.op == "grouped_mlp":
            rows = torch.arange(len(t["x"]), device=ids.device)
            ids = (rows[:, None] >= ids).sum(1, keepdim=True)
        ids = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
        return ids, t["scale"].reshape(ids.shape) if "scale" in t else torch.ones_like(ids)

    def _inputs(self, parts):
        """The activation's inputs, from a pre-activation for each weight."""
        if len(parts) == KINDS[self.kind].arity:
            return parts
        if self.form == "interleaved":
            return [parts[0][..., 0::2], parts[0][..., 1::2]]
        halves = parts[0].tensor_split(2, -1)
        return halves if self.form == "gate_up" else halves[::-1]

    def _parts(self, inputs):
        return inputs if len(inputs) == len(self.suffixes) else [packed(*inputs, self.form)]

    def eager(self, t):
        """Every expert on every token, in ops that every transform knows."""
        kind, (ids, scale) = KINDS[self.kind], self.slots(t)
        parts = [
            torch.einsum("tk,enk->ten", t["x"], t["w" + s]) + t.get("b" + s, 0)
            for s in self.suffixes
        ]
        hidden = kind.formula(*self._inputs(parts), **{name: t[name] for name in kind.learnable})
        rows = torch.einsum("ten,eon->teo", hidden, t["w_out"]) + t.get("b_out", 0)
        chosen = ids[..., None] == torch.arange(t["w"].shape[0], device=ids.device)
        return ((chosen * scale[..., None]).sum(1)[..., None] * rows).sum(1)

    def exact(self, tensors, grad, dtype, every_rounding=False):
        """A Total for the value and for each gradient. It rounds only the pre-activation."""
        ids, scale = self.slots(tensors)
        t = {name: each.detach().double() for name, each in tensors.items() if name != "routing"}
        t["x"], grad = (v.reshape(len(ids), v.shape[-1]).double() for v in (t["x"], grad))
        t["scale"] = scale.detach().double().flatten()
        totals = {
            name: Total(v.new_zeros(v.shape), v.new_zeros(v.shape))
            for name, v in (t | {"value": grad}).items()
        }
        rounded = (lambda v: v.to(dtype).double()) if every_rounding else (lambda v: v)
        for expert in ids.unique().tolist():
            if 0 <= expert < len(t["w"]):
                slots = (ids.flatten() == expert).nonzero()[:, 0]
                tokens = slots // ids.shape[1]
                terms = self._terms(t, expert, slots, tokens, grad[tokens], dtype, rounded)
                places = collections.defaultdict(lambda e=expert: ids.new_tensor([e]))
                places |= {"value": tokens, "x": tokens, "scale": slots}
                for name, (value, squares) in terms.items():
                    if name in KINDS[self.kind].learnable:
                        totals[name].value += value.sum_to_size(t[name].shape)
                        totals[name].squares += squares.sum_to_size(t[name].shape)
                    elif name in totals:
                        totals[name].add(places[name], value, squares)
        return totals

    def _terms(self, t, expert, slots, tokens, grad, dtype, rounded):
        """What one expert adds to each Total."""
        kind, x, scale = KINDS[self.kind], t["x"][tokens], t["scale"][slots, None]
        weights, w_out = [t["w" + s][expert] for s in self.suffixes], t["w_out"][expert]
        *biases, b_out = (
            t[name][expert] if name in t else 0
            for name in [*("b" + s for s in self.suffixes), "b_out"]
        )
        parts = [(x @ w.T + b).to(dtype).double() for w, b in zip(weights, biases)]
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [each.clone().requires_grad_() for each in self._inputs(parts)]
            own = {n: t[n].expand_as(inputs[0]).clone().requires_grad_() for n in kind.learnable}
            hidden = kind.formula(*inputs, **own)
            slopes = torch.autograd.grad(hidden.sum(), [*inputs, *own.values()])
        # The constants allow for absolute errors, where an activation or its slope is near zero.
        hidden = hidden.detach()
        hidden_squares = hidden**2 + 1 / 16
        rows, g = rounded(rounded(hidden) @ w_out.T + b_out), rounded(grad @ w_out)
        g_squares = g**2 + grad**2 @ w_out**2 / 16
        terms = {
            "value": (scale * rows, scale**2 * (hidden_squares @ w_out.T**2 + b_out**2 + rows**2)),
            "scale": (
                (g * hidden).sum(1) + (grad * b_out).sum(1),
                (g_squares * hidden_squares).sum(1) + (grad * b_out).square().sum(1),
            ),
            "w_out": (grad.T @ rounded(scale * hidden), grad.T**2 @ (scale**2 * hidden_squares)),
            "b_out": ((scale * grad).sum(0), (scale * grad).square().sum(0)),
        }
        gradients = [slope * g * scale for slope in slopes]
        squares = [(slope**2 + 1 / 4) * g_squares * scale**2 for slope in slopes]
        terms |= zip(own, zip(gradients[kind.arity :], squares[kind.arity :]))
        gradients, squares = (self._parts(each[: kind.arity]) for each in (gradients, squares))
        for suffix, gradient, square in zip(self.suffixes, gradients, squares):
            terms["w" + suffix] = rounded(gradient).T @ x, square.T @ x**2
            terms["b" + suffix] = rounded(gradient).sum(0), square.sum(0)
        dx = rounded(sum(rounded(gradient) @ w for gradient, w in zip(gradients, weights)))
        return terms | {"x": (dx, sum(s @ w**2 for s, w in zip(squares, weights)) + dx**2)}

    def judge(self, results, tensors, grad, dtype=None):
        """`dtype` is that of the arithmetic, where autocast makes it other than x's."""
        dtype = dtype or tensors["x"].dtype
        totals, wrong = self.exact(tensors, grad, dtype), []
        for name, result in results.items():
            like = grad.to(dtype) if name == "value" else tensors[name]
            assert (result.shape, result.dtype) == (like.shape, like.dtype), name
            bad = ~totals[name].admits(result, dtype).view(result.shape)
            if bad.any():
                wrong.append(
                    f"{name}: {int(bad.sum())} of {bad.numel()}, from {bad.nonzero()[0].tolist()} "
                    f"to {bad.nonzero()[-1].tolist()}: {result[bad][:3].tolist()} should be "
                    f"{totals[name].value.view(result.shape)[bad][:3].tolist()}"
                )
        assert not wrong, "\n".join(wrong)
        return results

    def check(self, tensors, function=None, frozen=(), grad=None):
        """Judges each element of the value, and of every gradient that is not frozen."""
        grad = gradient_for(tensors) if grad is None else grad
        return self.judge(step(function or self.ours, tensors, grad, frozen), tensors, grad)

    def check_inference(self, tensors, function=None):
        return self.check(tensors, function, frozen=tensors)["value"]


@pytest.fixture
def poisoned_memory():
    """Every new tensor starts as NaN, or as the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def poison_unused(mixture, tensors, grad):
    """Fills with NaN whatever no expert should read."""
    ids, _ = mixture.slots(tensors)
    unused = (ids < 0) | (ids >= len(tensors["w"]))
    assert unused.all(1).any()
    tensors["x"][unused.all(1)] = grad[unused.all(1)] = torch.nan
    tensors["scale"][unused.view(tensors["scale"].shape)] = torch.nan
