"""MLPs with low-rank terms, and how they are compared with the same in float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from fused_act.backends import select
from fused_act.backends.problems import split
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import PLACES, Adapter, Mlp, Projection
from fused_act.ops.names import resolve
from tests.mlp.dense import mlps
from tests.mlp.experts.cases import KINDS
from tests.support.environment import HAS_GPU
from tests.support.plans import own_plans

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# Rows, inputs and the value's width: several of the kernels' tiles, and ragged edges.
SIZES = (2, 550, 264, 840) if HAS_GPU else (2, 35, 24, 136)
SMALL = (2, 3, 16, 24)
BASES = ("w", "w_up", "w_out", "b", "b_up", "b_out")
# Of the norm. A missing term or scale changes it by a fifth or more.
TOLERANCES = {BF16: 0.012, FP16: 0.0015, FP32: 3e-6, FP64: 1e-13}


def _path(request):
    if request.param == "torch":
        with fa.backend("torch"):
            yield request.param
        return
    request.getfixturevalue("on_hoppers_gemm" if request.param == "cute" else "on_triton")
    if request.param == "triton":
        request.getfixturevalue("off_hopper")
    yield request.param


@pytest.fixture
def off_hopper(monkeypatch):
    """As on any other GPU, the saved pre-activations lack their terms."""
    monkeypatch.setattr(select, "adds_terms_after_gemms", lambda device: True)
    with own_plans():
        yield


path = pytest.fixture(_path, params=["torch", "triton", "cute"], name="path")
each_path = pytest.mark.usefixtures("path")


@dataclasses.dataclass(frozen=True)
class Adapted:
    """An MLP as a function of a dict of tensors. A LoRA's are A_in, B_in and keep_in, and so on."""

    kind: str = "swiglu"
    form: str = "pair"
    ranks: tuple = (16, 16, 16)  # for each of PLACES, where 0 is no LoRA
    last: bool = True
    bias: bool = False
    recompute: bool = False
    dropout: tuple = ()  # the places that have a mask
    opaque: bool = False  # the base layers are called, and only their results are passed
    scales: tuple = (0.7, 1.4, -0.6)

    def __str__(self):
        fields = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in fields) or "plain"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def suffixes(self):
        return ["", "_up"] if KINDS[self.kind].arity == 2 and self.form == "pair" else [""]

    @property
    def layout(self):
        return "gate_up" if self.form == "pair" else self.form

    def tensors(self, device, dtype=BF16, sizes=SIZES, adapters=FP32):
        """Each term is about as large as its base's result. float64 is for all or none."""
        (*leading, k, n), kind = sizes, KINDS[self.kind]
        adapters = FP64 if dtype == FP64 else adapters

        def normal(*shape, dtype=dtype):
            return (torch.randn(shape, device=device) / max(2 * shape[-1], 1) ** 0.5).to(dtype)

        t = {"x": torch.randn((*leading, k), device=device).to(dtype)}
        first = n * kind.arity // len(self.suffixes), k
        shapes = dict.fromkeys(self.suffixes, first) | ({"_out": (k + 8, n)} if self.last else {})
        for suffix, (outputs, inputs) in shapes.items():
            t["w" + suffix] = normal(outputs, inputs)
            if self.bias:
                t["b" + suffix] = torch.randn(outputs, device=device).div(2).to(dtype)
            place = suffix[1:] or "in"
            if rank := self.ranks[PLACES.index(place)]:
                t[f"A_{place}"] = normal(rank, inputs, dtype=adapters)
                t[f"B_{place}"] = normal(outputs, rank, dtype=adapters)
                if place in self.dropout:
                    t[f"keep_{place}"] = torch.rand((*leading, inputs), device=device) > 0.3
        for name in kind.learnable:
            t[name] = (torch.rand(n, device=device) / 2 + 0.5).to(adapters)
        return t

    def activation(self, t):
        kind = KINDS[self.kind]
        own = {name: t[name] for name in kind.learnable}
        return kind.activation.bind(**own) if own else kind.activation

    def ours(self, t):
        if self.opaque or self.dropout:
            return self._as_a_layer_does(t)
        *first, last = (
            fa.LoRA(t[f"A_{place}"], t[f"B_{place}"], scale) if f"A_{place}" in t else None
            for place, scale in zip(PLACES, self.scales)
        )
        weight, bias = ([t.get(kind + suffix) for suffix in self.suffixes] for kind in "wb")
        if len(weight) == 1:
            weight, bias, first = weight[0], bias[0], first[0]
        options = {"activation": self.activation(t), "layout": self.layout}
        if not self.last:
            return fa.linear_act(t["x"], weight, bias, lora=first, **options)
        options |= {"recompute": self.recompute, "lora_in": first, "lora_out": last}
        return fa.mlp(t["x"], weight, t["w_out"], bias, t.get("b_out"), **options)

    def _as_a_layer_does(self, t):
        adapters = [
            Adapter(t[f"A_{p}"], t[f"B_{p}"], scale, t.get(f"keep_{p}")) if f"A_{p}" in t else None
            for p, scale in zip(PLACES, self.scales)
        ]
        x, bound = t["x"], resolve(self.activation(t))
        gate, up, down = (
            Projection(t["w" + suffix], t.get("b" + suffix), lora) if "w" + suffix in t else None
            for suffix, lora in zip(("", "_up", "_out"), adapters)
        )
        mlp = Mlp(x, gate, up, down)
        if not self.opaque:
            return entry.run(mlp, bound, self.layout, self.recompute)
        firsts = [Projection(None, None, p.lora, F.linear(x, p.weight, p.bias)) for p in mlp.firsts]
        last = down and (lambda value: F.linear(value, down.weight, down.bias))
        return entry.run_over_bases(x, firsts, last, adapters[2], bound, self.layout)

    def eager(self, t):
        """As PEFT computes it."""

        def layer(x, suffix):
            y, place = F.linear(x, t["w" + suffix], t.get("b" + suffix)), suffix[1:] or "in"
            if (a := t.get(f"A_{place}")) is None:
                return y
            thin = F.linear(x.to(a.dtype) * t.get(f"keep_{place}", 1), a)
            term = F.linear(thin, t[f"B_{place}"]) * self.scales[PLACES.index(place)]
            return (y + term).to(y.dtype)

        kind, inputs = KINDS[self.kind], [layer(t["x"], suffix) for suffix in self.suffixes]
        inputs = split(inputs[0], self.layout) if len(inputs) < kind.arity else inputs
        value = kind.formula(*inputs, **{name: t[name] for name in kind.learnable})
        return layer(value, "_out") if self.last else value

    def gradient_for(self, t):
        width = len(t["w_out"]) if self.last else len(t["w"]) * len(self.suffixes)
        width //= 1 if self.last else KINDS[self.kind].arity
        return torch.randn((*t["x"].shape[:-1], width), device=t["x"].device)

    def check(self, tensors, function=None, frozen=(), dtype=None):
        """Judges the value and every gradient. ``dtype`` is the value's, if it is not x's."""
        dtype = dtype or tensors["x"].dtype
        grad = self.gradient_for(tensors).to(dtype)
        exact = step(self.eager, in_float64(tensors), grad, frozen)
        results = step(function or self.ours, tensors, grad, frozen)
        for name, result in results.items():
            assert result.dtype == (dtype if name == "value" else tensors[name].dtype), name
            tolerance = max(TOLERANCES[dtype], TOLERANCES[result.dtype])
            assert_near(name, result, exact[name], tolerance)
        return results


def in_float64(tensors):
    return {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}


def masks(tensors):
    return [name for name in tensors if name.startswith("keep")]


def step(function, tensors, grad, frozen=()):
    return mlps.step(function, tensors, grad, [*frozen, *masks(tensors)])


def trainable(tensors, frozen=()):
    frozen = [*frozen, *masks(tensors)]
    return {name: t.detach().requires_grad_(name not in frozen) for name, t in tensors.items()}


def assert_near(name, result, exact, tolerance):
    """The norm finds a small error everywhere, and the maximum a large one at a tile's edge."""
    assert result.shape == exact.shape, name
    if exact.numel():
        error = (result.double() - exact).abs()
        assert error.norm() <= tolerance * exact.norm(), f"{name}: {error.norm() / exact.norm()}"
        assert error.max() <= 3 * tolerance * exact.abs().max(), f"{name}: {error.max()} at most"
