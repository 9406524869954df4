"""Proves that a graph equals a built-in op on every input, which no set of test inputs could.

Both become polynomials in their inputs and in a few functions, such as σ, of other polynomials.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, map_arg

from fused_act.matching.nodes import name_of

_MAX_TERMS = 64


class Polynomial:
    def __init__(self, terms: Mapping[tuple[str, ...], float]) -> None:
        """``terms`` maps each term's sorted factors to its coefficient."""
        self.terms = {factors: number for factors, number in terms.items() if number}
        if len(self.terms) > _MAX_TERMS:
            raise OverflowError

    def __repr__(self) -> str:
        """Coefficients have eight digits, since models write √(2/π) as a rounded literal."""
        return " + ".join(f"{n:.7e}{''.join(factors)}" for factors, n in sorted(self.terms.items()))

    def __add__(self, other: Any) -> "Polynomial":
        terms = collections.defaultdict(float, self.terms)
        for factors, number in _lifted(other).terms.items():
            terms[factors] += number
        return Polynomial(terms)

    def __mul__(self, other: Any) -> "Polynomial":
        terms: dict[tuple[str, ...], float] = collections.defaultdict(float)
        for left, a in self.terms.items():
            for right, b in _lifted(other).terms.items():
                terms[tuple(sorted(left + right))] += a * b
        return Polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__


def _lifted(value: Any) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial({(): float(value)})


def _factor(name: str, *operands: Any) -> Polynomial:
    return Polynomial({(f"·{name}{[_lifted(x) for x in operands]}",): 1.0})


def variables(count: int) -> list[Polynomial]:
    return [_factor(f"x{i}") for i in range(count)]


# The arguments have PyTorch's names, since callers use them as keywords.


def _sigmoid(x: Any) -> Any:
    return _factor("sigmoid", x)


def _tanh(x: Any) -> Any:
    return 2 * _sigmoid(2 * x) + -1


def _silu(x: Any) -> Any:
    return x * _sigmoid(x)


def _normal(x: Any) -> Any:
    return 0.5 * (1 + _factor("erf", x * math.sqrt(0.5)))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * _normal(x)
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _factor("max", x, min)
    return x if max is None else _factor("min", x, max)


def _relu(x: Any) -> Any:
    return _clamp(x, 0)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return _factor("softplus", x, beta, threshold)


def _power(x: Any, exponent: Any) -> Any:
    return functools.reduce(operator.mul, [x] * {2: 2, 3: 3}[exponent])


def _limited(gate: Any, up: Any, limit: float | None) -> tuple[Any, Any]:
    return (gate, up) if limit is None else (_clamp(gate, max=limit), _clamp(up, -limit, limit))


def _swiglu(gate: Any, up: Any, limit: float | None = None) -> Any:
    gate, up = _limited(gate, up, limit)
    return _silu(gate) * up


def _swiglu_oai(gate: Any, up: Any, alpha: float = 1.702, limit: float | None = None) -> Any:
    gate, up = _limited(gate, up, limit)
    return gate * _sigmoid(alpha * gate) * (up + 1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": lambda x, y: x + -1 * y,
    "neg": lambda x: -1 * x,
    "mul": operator.mul,
    **dict.fromkeys(("div", "truediv"), lambda x, y: x * (1 / y)),
    "pow": _power,
    "square": lambda x: x * x,
    **dict.fromkeys(("sigmoid", "expit"), _sigmoid),
    "tanh": _tanh,
    "silu": _silu,
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * _tanh(_softplus(x)),
    "relu": _relu,
    "relu6": lambda x: _clamp(x, 0, 6),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda x, negative_slope=0.01: _factor("leaky_relu", x, negative_slope),
    **{name: functools.partial(_factor, name) for name in ("erf", "sqrt")},
}
# These are the textbook forms, whereas the ops' own formulas are written for accuracy. A built-in
# that is in neither table is never matched, and a new op is defined in its place.
_BUILT_INS: dict[str, Callable[..., Any]] = {
    "relu_sq": lambda x: _relu(x) * _relu(x),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "softcap": lambda x, cap: cap * _tanh(x * (1 / cap)),
    "swiglu": _swiglu,
    "swiglu_oai": _swiglu_oai,
    "geglu": lambda gate, up, approximate="tanh": _gelu(gate, approximate) * up,
    "reglu": lambda gate, up: _relu(gate) * up,
    "glu": lambda gate, up: _sigmoid(gate) * up,
    "gelu_10": lambda x: _clamp(_gelu(x), -10, 10),
    "laplace": lambda x: _normal((x + -0.707107) * (1 / 0.282095)),
    "sqrtsoftplus": lambda x: _factor("sqrt", _softplus(x)),
}


def form_of_graph(graph: Graph, inputs: Sequence[Polynomial]) -> str | None:
    """The graph's normal form, or None if it has a function or an argument not known here."""
    values: dict[Any, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs))
    *steps, output = graph.nodes
    try:
        for node in steps[len(inputs) :]:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _FUNCTIONS[name_of(node)](*args, **kwargs)
    except (KeyError, TypeError, ArithmeticError):
        return None
    return repr(values[output.all_input_nodes[0]])


def form_of_built_in(name: str, inputs: Sequence[Polynomial], options: Any) -> str | None:
    function = _BUILT_INS.get(name) or _FUNCTIONS.get(name)
    return repr(function(*inputs, **options)) if function else None
