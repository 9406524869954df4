"""``python -m tools.stubs`` declares each op's and each layer's parameters to type checkers.

The ops and layers are made at run time, from activations.py. The stubs have no module of the same
name, so they hide no source from mypy: ``fused_act`` and ``fused_act.nn`` import them for type
checkers only.
"""

import inspect
import subprocess
import sys
import textwrap
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import fused_act as fa
from fused_act import activations
from fused_act.backends.select import BACKEND_NAMES
from fused_act.nn import layers
from fused_act.ops.definition import Op
from fused_act.ops.pointwise.signature import SHARED_TENSORS

ROOT = Path(__file__).parent.parent
_HEADER = "# Generated from activations.py by `python -m tools.stubs`. Do not edit.\n"
_OP_IMPORTS = """\
# Each op narrows the **options of Op's methods to its own.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Generator
from contextlib import contextmanager
from typing import Literal

from torch import Tensor, nn

from fused_act.ops.definition import Bound, Op
"""
_LAYER_IMPORTS = """
from typing import Literal

from torch import Tensor

from fused_act.ops.layer import Layer
"""
_HELP = {
    "bias": "Is added to a single or packed input before the activation.",
    "row_scale": "Multiplies the result, with one value for each row.",
    "layout": "How a single input's last dimension is split into gate and up.",
    "precision": '"fast" uses the approximate instructions of NVIDIA GPUs.',
    "backend": 'None means that of ``fa.backend``, else FUSED_ACT_BACKEND, else "auto".',
}


def _spell_type(annotation: Any) -> str:
    """Unlike repr, this gives the same text in every version of Python."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, members))}]"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_spell_type, members))
    return "None" if annotation is types.NoneType else str(annotation.__name__)


def _docstring(text: str | None, arguments: Iterable[str] = ()) -> str:
    text = inspect.cleandoc(text or "")
    if lines := [f"    {name}: {_HELP[name]}" for name in arguments if name in _HELP]:
        text = "\n".join([text, "", "Args:", *lines])
    return f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'


def _block(head: str, *statements: str) -> str:
    return head + ":\n" + textwrap.indent("\n".join(statements), "    ")


def _method(name: str, parameters: Iterable[inspect.Parameter], returns: str, body: str) -> str:
    spelled = ["self"]
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in spelled:
            spelled.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        spelled.append(f"{parameter.name}: {_spell_type(parameter.annotation)}{default}")
    return _block(f"def {name}({', '.join(spelled)}) -> {returns}", body)


def _declare_op(op: Op) -> str:
    signature, parameters = op._signature, dict(op.__signature__.parameters)
    if op._takes_up and not signature.default_layout:  # one tensor cannot stand for both inputs
        parameters["up"] = parameters["x"].replace(name="up")
    keywords = [p for p in parameters.values() if p.kind is p.KEYWORD_ONLY]
    options = [p for p in keywords if p.name not in SHARED_TENSORS]
    name = f"_{op.__name__.title().replace('_', '')}Op"
    summary = signature.formula.function.__doc__
    declaration = _block(
        f"class {name}(Op)",
        _method("__call__", parameters.values(), "Tensor", _docstring(summary, parameters)),
        _method("bind", options, "Bound", _docstring(Op.bind.__doc__)),
        _method("module", options, "nn.Module", _docstring(Op.module.__doc__)),
    )
    # An editor shows this string when the pointer is on the op's name.
    return f"{declaration}\n\n{op.__name__}: {name}\n{_docstring(summary)}\n"


def _declare_layer(layer: Any) -> str:
    parameters = inspect.signature(layer).parameters.values()
    _, *inputs = inspect.signature(layer.forward).parameters.values()
    return _block(
        f"class {layer.__name__}(Layer)",
        _docstring(layer.__doc__, [p.name for p in parameters]),
        *(f"{p.name}: {_spell_type(p.annotation)}" for p in parameters),
        _method("__init__", parameters, "None", "..."),
        _method("forward", inputs, "Tensor", "..."),
    )


def _declare_backend() -> str:
    head = f"def backend(name: Literal{list(BACKEND_NAMES)}) -> Generator[None]"
    return "@contextmanager\n" + _block(head, _docstring(fa.backend.__doc__))


def _formatted(*parts: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "stub.pyi"]
    source = _HEADER + "\n".join(parts)
    return subprocess.check_output(command, input=source, cwd=ROOT, encoding="utf-8")


def generate() -> dict[Path, str]:
    """Returns each stub's path and what it should contain."""
    ops = [_declare_op(getattr(activations, name)) for name in activations.__all__]
    classes = [_declare_layer(getattr(layers, name)) for name in layers.__all__]
    return {
        ROOT / "fused_act/_op_stubs.pyi": _formatted(_OP_IMPORTS, _declare_backend(), *ops),
        ROOT / "fused_act/nn/_layer_stubs.pyi": _formatted(_LAYER_IMPORTS, *classes),
    }


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text, encoding="utf-8")
