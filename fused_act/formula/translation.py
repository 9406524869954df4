"""Translates a traced ATen graph into primitives, and refuses an op that has no primitive."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fused_act.formula.listing import Listing, ancestors
from fused_act.formula.mistakes import OUTSIDE, Mistake
from fused_act.formula.primitives import PRIMITIVES, primitive_name

_IDENTITIES = {"alias", "clone", "expand", "lift_fresh_copy", "lift_fresh"}
_SYNONYMS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_not": "logical_not",
}
# Exponents that need no pow, which takes some 60 instructions.
_SHORT_POWERS = (0.5, -0.5, *range(-3, 9))


def translate(module: GraphModule) -> Listing:
    """The graph's last result is the formula's value; any before it are gradients."""
    (results,) = module.graph.output_node().args
    assert isinstance(results, (tuple, list))
    for node in module.graph.nodes:
        if primitive_name(node) == "copy_":
            raise Mistake("it writes to an input. Use out-of-place functions.")
    translator = _Translator(module, ancestors(results[-1]))
    needed = ancestors(*results)
    for node in module.graph.nodes:
        if node in needed and node.op != "placeholder":
            translator.add(node)
    numbers = [translator.operand(result, "f") for result in results]
    return Listing(translator.arguments, translator.steps, numbers)


class _Translator:
    """Values are floats ("f") or booleans ("b"). A step that is repeated is listed once."""

    def __init__(self, module: GraphModule, forward_nodes: set[Node]) -> None:
        self._module = module
        self._forward_nodes = forward_nodes
        placeholders = module.graph.find_nodes(op="placeholder")
        self.arguments = len(placeholders)
        self.steps: list[tuple[Any, ...]] = []
        self._numbers: dict[Node, int] = {node: i for i, node in enumerate(placeholders)}
        self._listed: dict[str, int] = {}

    def add(self, node: Node) -> None:
        if node.op == "get_attr":
            self._numbers[node] = self._constant(self._literal(node))
            return
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor) or example.ndim or example.is_complex():
            raise self._refusal(node)
        kind = "b" if example.dtype == torch.bool else "f"
        self._numbers[node] = self._convert(self._rewrite(node, example.dtype), kind)

    def operand(self, argument: Any, kind: str) -> int:
        number = self._numbers[argument] if isinstance(argument, Node) else self._constant(argument)
        return self._convert(number, kind)

    def _rewrite(self, node: Node, dtype: torch.dtype) -> int:
        name, arguments = primitive_name(node), node.args
        if name in ("scalar_tensor", "full", "full_like"):
            return self.operand(arguments[-1], "f")
        if name in ("zeros_like", "ones_like", "empty", "empty_permuted"):
            return self._constant(name == "ones_like")
        if name in _SYNONYMS and dtype == torch.bool:
            name = _SYNONYMS[name]
        # Autograd detaches the outputs that it saves; to keep that would cut second derivatives.
        if (
            name in _IDENTITIES
            or (name == "detach" and node not in self._forward_nodes)
            or (name == "_to_copy" and dtype in (torch.float32, torch.bool))
        ):
            return self.operand(arguments[0], "f")
        if name == "_to_copy":
            raise Mistake(f"it casts to {dtype}. Leave dtypes to the op.")
        if name == "sigmoid_backward":
            grad, output = (self.operand(argument, "f") for argument in arguments)
            return self._step("mul", grad, self._sigmoid_slope(output))
        if name == "div" and (rounding := node.kwargs.get("rounding_mode")):
            a, b = (self.operand(argument, "f") for argument in arguments)
            quotient = self._step("div", a, b)
            return self._step("trunc", quotient) if rounding == "trunc" else self._floored(a, b)
        if name == "_prelu_kernel":
            x, weight = (self.operand(argument, "f") for argument in arguments)
            scaled = self._step("mul", x, self._step("per_channel", weight))
            return self._step("where", self._step("gt", x, self._constant(0)), x, scaled)
        if name == "pow" and arguments[1] in _SHORT_POWERS:
            return self._power(self.operand(arguments[0], "f"), arguments[1])
        if name == "pow" and arguments[0] == 2:
            return self._step("exp2", self.operand(arguments[1], "f"))

        primitive = PRIMITIVES.get(name)
        options = {key: value for key, value in node.kwargs.items() if value is not None}
        alpha = options.pop("alpha", 1)
        if primitive is None or options or len(arguments) != len(primitive.takes):
            raise self._refusal(node)
        if primitive.decomposed or (primitive.internal and node in self._forward_nodes):
            raise self._refusal(node)
        operands = [self.operand(*pair) for pair in zip(arguments, primitive.takes)]
        if alpha != 1:
            operands[1] = self._step("mul", operands[1], self.operand(alpha, "f"))
        return self._step(name, *operands)

    def _sigmoid_slope(self, output: int) -> int:
        """σ(z)·σ(−z): ATen's σ(z)·(1 − σ(z)) has no correct digit left at z = 17."""
        name, *operands = self._producer(output)
        if name == "sigmoid":
            complement = self._step("sigmoid", self._step("neg", *operands))
        else:
            complement = self._step("sub", self._constant(1), output)
        return self._step("mul", output, complement)

    def _floored(self, a: int, b: int) -> int:
        """a // b, which agrees with the remainder where the rounded a / b would not."""
        rest, zero = self._step("fmod", a, b), self._constant(0)
        whole = self._step("round", self._step("div", self._step("sub", a, rest), b))
        below = self._step("lt", self._step("mul", rest, self._step("sign", b)), zero)
        floored = self._step("sub", whole, self._convert(below, "f"))
        return self._step("where", self._step("eq", b, zero), self._step("div", a, b), floored)

    def _power(self, base: int, exponent: Any) -> int:
        if exponent in (0.5, -0.5):
            return self._step("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent < 0:
            return self._power(self._step("div", self._constant(1), base), -exponent)
        if exponent < 2:
            return base if exponent else self._constant(1)
        return self._step("mul", self._power(base, exponent - 1), base)

    def _literal(self, node: Node) -> float:
        """The value of a tensor made from a number. Any other tensor could change after tracing."""
        tensor = getattr(self._module, str(node.target))
        if tensor.ndim or not all(
            primitive_name(user).startswith("lift_fresh") for user in node.users
        ):
            raise Mistake(
                "it uses a tensor that is not one of its inputs. Make it a torch.Tensor parameter."
            )
        return float(tensor)

    def _convert(self, number: int, kind: str) -> int:
        name = self._producer(number)[0]
        if kind == (PRIMITIVES[name].gives if name in PRIMITIVES else "f"):
            return number
        if kind == "b":
            return self._step("ne", number, self._constant(0))
        return self._step("where", number, self._constant(1), self._constant(0))

    def _producer(self, number: int) -> tuple[Any, ...]:
        return self.steps[number - self.arguments] if number >= self.arguments else ("argument",)

    def _constant(self, value: float) -> int:
        return self._step("constant", float(value))

    def _step(self, *step: Any) -> int:
        key = repr(step)  # which, unlike ==, tells 0.0 from -0.0
        if key not in self._listed:
            self._listed[key] = self.arguments + len(self.steps)
            self.steps.append(step)
        return self._listed[key]

    def _refusal(self, node: Node) -> Mistake:
        if torch.Tag.pointwise not in getattr(node.target, "tags", [torch.Tag.pointwise]):
            advice = f"If it mixes elements: {OUTSIDE} Otherwise write"
        else:
            advice = "Write"
        known = ", ".join(sorted(name for name, row in PRIMITIVES.items() if not row.internal))
        return Mistake(
            f"it or its derivative uses {node.target}, which has no elementwise kernel. "
            f"{advice} it with functions that PyTorch decomposes into these: {known}."
        )
