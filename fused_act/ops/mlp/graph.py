"""Autograd's graph of an MLP, as data. Python records it in autograd.py, and C++ in graph.h.

    x, gate's and up's tensors ─ first half ─ pre ─ last half ─ y
                                   down's, the router's and the activation's tensors ─┘

With ``recompute`` one node is both halves, so that a tile of tokens can go all the way back. So it
is in FP8, where the gradient that passes between them need never exist in 16 bits.

As with F.linear, a weight's gradient and its input's come from one node, so no hook can update the
weight in between. Each node has one output and computes only what this backward pass asks for,
since pipelining's split backward needs both.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.formula.variants import Formula
from fused_act.ops.definition import Op
from fused_act.ops.mlp.backward import AFTER_ACTIVATION
from fused_act.ops.mlp.call import MlpCall
from fused_act.ops.mlp.operands import PLACES, gradient_name
from fused_act.ops.mlp.passes import (
    EXPERTS_FOR_BACKWARD,
    FORWARD,
    LINEAR_ACT_FOR_BACKWARD,
    MlpOp,
)
from fused_act.ops.mlp.recipe import FP8Recipe

Names = tuple[str, ...]
_FIRST = PLACES[:2]
# In older versions, holding a Python Function's node does not keep it alive.
NODES_OWN_THEMSELVES = torch.__version__ >= "2.14"


class Pass(NamedTuple):
    """Calls an op, below autograd."""

    op: MlpOp
    inputs: Names
    outputs: Names


class Placeholder(NamedTuple):
    """A tensor without numbers, with x's dtype."""

    name: str
    sizes: tuple[int | tuple[str, int, int | None], ...]  # each is a number, or a slice of a shape


class Node(NamedTuple):
    """Gives tensors that exist already a history. Its backward is a call of the backward pass."""

    inputs: Names
    outputs: Names
    incoming: Names  # their gradients
    saved: Names = ()
    gradients: Names = ()  # of the inputs. Without any, it hands its own gradient on.
    # What the next node would compute, and this one has at hand. It holds unless a hook intervenes.
    shortcuts: Names = ()


class Graph(NamedTuple):
    steps: Sequence[Pass | Placeholder | Node]
    results: Names
    # Operands are saved as views, which keep their memory when something assigns to their .data.
    operands: Names
    check_formula: Callable[[], None]  # raises if the activation has changed since


class _Form(NamedTuple):
    """All that a graph depends on."""

    given: Names
    learning: Names
    transposed: Names
    results: Names
    presorted: bool
    saves_value: bool
    saves_bases: bool
    recompute: bool
    hooked: bool  # whether saved-tensor hooks are on, as in a checkpoint
    recipe: FP8Recipe | None

    def is_plain(self, places: Collection[str] = PLACES) -> bool:
        return self.recipe is None and not self.having("lora", "fp8", places=places)

    @property
    def routing(self) -> Names:
        return tuple(name for name in self.given if name in ("routing", "scale"))

    @property
    def learnable(self) -> Names:
        return tuple(name for name in self.given if name.startswith("learnable"))

    def having(self, *prefixes: str, places: Collection[str] = PLACES) -> Names:
        """The given tensors of these projections."""
        own = (name for name in self.given if name.rpartition("_")[2] in places)
        return tuple(name for name in own if name.startswith(prefixes or ""))

    def node(
        self, inputs: Sequence[str], outputs: Names, saved: Sequence[str], *shortcuts: str
    ) -> Node:
        learning = tuple(name for name in inputs if name in (*self.learning, "pre"))
        gradients = tuple(gradient_name(name, name in self.transposed) for name in learning)
        incoming, saved = tuple(map(gradient_name, outputs)), tuple(dict.fromkeys(saved))
        return Node(learning, outputs, incoming, saved, gradients, shortcuts)


_graphs: dict[object, Graph] = {}  # never cleared, since the registry's nodes point into them


def graph_of(call: MlpCall[Tensor], options: dict[str, object], hooked: bool) -> Graph:
    tensors = call.tensors
    form = _Form(
        given=tuple(tensors),
        learning=tuple(name for name, tensor in tensors.items() if tensor.requires_grad),
        transposed=tuple(n for n, t in tensors.items() if n.startswith("w_") and _is_transposed(t)),
        results=tuple(call.wanted),
        presorted=call.presorted,
        saves_value=call.saves_value,
        saves_bases=not call.is_routed and select.adds_terms_after_gemms(call.device),
        recompute=bool(options.get("recompute")),
        hooked=hooked,
        recipe=call.recipe,
    )
    formula = call.activation.formula
    key = form, formula, options["activation"]
    if key not in _graphs:
        check = functools.partial(_check_formula, call.activation.op, formula)
        write = _in_one_node if form.recompute and "w_out" in tensors else _in_halves
        write = _lone_projection if call.is_lone_projection else write
        steps = _over_bases(form) if "base_in" in tensors else write(form)
        _graphs[key] = Graph(steps, form.results, form.given, check)
    return _graphs[key]


def _is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(-2) == 1) and bool(weight.stride(-1) != 1)


def _check_formula(op: Op, then: Formula) -> None:
    """The passes know an activation by its name alone."""
    if op._signature.formula is not then:
        raise RuntimeError(f"{then.name} was defined again after this forward. Repeat the forward.")


def _rank_activations(form: _Form) -> Names:
    first, last = form.having("lora", places=_FIRST), form.having("lora", places=["out"])
    return ("rank_in",) * bool(first) + ("rank_out",) * bool(last)


def _over_bases(form: _Form) -> list[Pass | Placeholder | Node]:
    """The base layers have their own nodes, and the caller multiplies by the last b."""
    kept = () if form.recompute else _rank_activations(form)
    outputs = tuple(dict.fromkeys((*form.results, *kept)))
    node = form.node(form.given, form.results, form.given + kept)
    return [Pass(FORWARD, form.given, outputs), node]


def _lone_projection(form: _Form) -> list[Pass | Placeholder | Node]:
    ranks = _rank_activations(form)
    node = form.node(form.given, form.results, _read_by_first_half(form, ranks))
    return [Pass(FORWARD, form.given, (*form.results, *ranks)), node]


def _in_one_node(form: _Form) -> list[Pass | Placeholder | Node]:
    node = form.node(form.given, ("y",), ("x", *form.having(places=_FIRST), *_read_later(form)))
    return _ending_with(Pass(_forward_op(form), form.given, ("y",)), node, form)


def _forward_op(form: _Form) -> MlpOp:
    """For a pass from x to y."""
    return EXPERTS_FOR_BACKWARD if form.routing and form.is_plain() else FORWARD


def _ending_with(last: Pass, node: Node, form: _Form) -> list[Pass | Placeholder | Node]:
    """A checkpoint stops recomputing once all is saved. So that pass comes later, as in eager."""
    if not form.hooked:
        return [last, node]
    early = Placeholder("early y", (("x", 0, -1), ("w_out", -2, -1)))
    later = Node((early.name,), ("y",), ("grad_y",))
    return [early, node._replace(outputs=(early.name,)), last, later]


def _in_halves(form: _Form) -> list[Pass | Placeholder | Node]:
    firsts, lasts, learnable = (
        form.having(places=_FIRST),
        form.having(places=["out"]),
        form.learnable,
    )
    ranks = _rank_activations(form)
    first_ranks, last_ranks = (
        tuple(n for n in ranks if n == own) for own in ("rank_in", "rank_out")
    )
    kept, read = _needs_of_last_half(form)

    steps: list[Pass | Placeholder | Node] = []
    # Otherwise the last matmul is a pass of its own, which compilers and checkpoints can see.
    is_one_pass = bool(form.routing or (lasts and not form.is_plain(["out"]) and not form.hooked))
    if is_one_pass:
        outputs = tuple(dict.fromkeys(("y", *kept, *ranks)))
        steps.append(Pass(_forward_op(form), form.given, outputs))
    elif "pre_in" in kept and form.is_plain() and not learnable:
        steps.append(Pass(LINEAR_ACT_FOR_BACKWARD, ("x", *firsts), (*kept, "value")))
    else:
        inputs = tuple(
            name for name in form.given if name not in ("w_out", "b_out", "fp8_scale_out")
        )
        outputs = "value", *kept, *first_ranks, *["rank_out"] * ("lora_a_out" in lasts)
        steps.append(Pass(FORWARD, inputs, tuple(dict.fromkeys(outputs))))

    saved, own = (*kept, *read, *last_ranks), (*lasts, "scale", *learnable)
    if {"x", *firsts}.isdisjoint(form.learning):
        last_half = form.node(own, form.results, saved)
    elif _joins_halves(form):
        last_half = form.node(form.given, form.results, ("x", *firsts, *first_ranks, *saved))
    else:
        steps += _first_half(form, first_ranks)
        shortcuts = (gradient_name(name) for name in form.learning if name in ("b_in", "b_up"))
        last_half = form.node(("pre", *own), form.results, saved, *shortcuts)
    if is_one_pass or not lasts:
        return [*steps, last_half]

    inputs = "value", *lasts, *["rank_out"] * ("lora_a_out" in lasts)
    return [*steps, *_ending_with(Pass(FORWARD, inputs, ("y",)), last_half, form)]


def _joins_halves(form: _Form) -> bool:
    """A second derivative then starts again from x, so that must be saved anyway."""
    is_fp8 = form.recipe is not None or bool(form.having("fp8", places=_FIRST))
    has_bases = form.saves_bases and bool(form.having("lora", places=_FIRST))
    return is_fp8 and "y" in form.results and "x" in _read_by_first_half(form, ()) and not has_bases


def _first_half(form: _Form, ranks: Names) -> tuple[Placeholder, Node]:
    slots = ("routing", 0, None) if form.routing and not form.presorted else ("x", 0, -1)
    sizes = slots, len(form.having("w_", places=_FIRST)), ("w_in", -2, -1)
    node = form.node(("x", *form.having(places=_FIRST)), ("pre",), _read_by_first_half(form, ranks))
    return Placeholder("pre", sizes), node


def _read_by_first_half(form: _Form, ranks: Names) -> list[str]:
    weights, factors = (
        form.having("w_", "fp8", places=_FIRST),
        form.having("lora", "keep", places=_FIRST),
    )
    saved = [*factors, *ranks, *form.routing]
    if form.routing or factors or not set(weights).isdisjoint(form.learning):
        saved.append("x")
    if form.routing or "x" in form.learning:
        saved += weights
    return saved


def _is_deep(form: _Form) -> bool:
    """Whether a gradient passes the activation."""
    return not AFTER_ACTIVATION.issuperset(form.learning)


def _read_later(form: _Form) -> Names:
    """The operands that the way back to the pre-activations reads."""
    read = *form.having("lora", "keep", places=["out"]), *form.routing, *form.learnable
    if form.routing:
        return read + form.having(places=["out"])
    return read + form.having("w_", "fp8", places=["out"]) * _is_deep(form)


def _needs_of_last_half(form: _Form) -> tuple[Names, Names]:
    """What it keeps of the first half's results, and which operands it reads."""
    places, factors = _FIRST[: 1 + ("w_up" in form.given)], form.having("lora", places=_FIRST)
    if not form.routing and (form.saves_value or not _is_deep(form)):
        return ("value",), _read_later(form)
    if factors and form.saves_bases:
        return (*(f"base_{place}" for place in places), "rank_in"), (*factors, *_read_later(form))
    parts = ("pre", "pre_scale") if form.recipe and form.recipe.saved else ("pre",)
    return tuple(f"{part}_{place}" for part in parts for place in places), _read_later(form)
