"""What type checkers, editors, help() and inspect see of the ops and layers."""

import inspect
import pydoc
import re
import subprocess
import sys
import typing

import pytest
import torch

import fused_act as fa
from fused_act.backends.problems import LAYOUTS
from fused_act.ops.pointwise.signature import Layout
from tests.conftest import ROOT
from tools import stubs

# mypy must report exactly the lines that end in an error code, after the README's example.
PROGRAM = """
import functools
import torch.nn.functional as F

x = torch.randn(4, 8)
y = fa.swiglu(x, limit=7, layout="interleaved", bias=x[0], precision="fast", backend=None)
y = fa.softcap(x, cap=3.0) + fa.logaddexp(x, x) + fa.gelu.bind(approximate="tanh")(x)
modules: list[torch.nn.Module] = [fa.nn.GELU("tanh"), fa.nn.SiLU(True), fa.softcap.module(cap=2)]
limit: float | None = fa.nn.SwiGLU(limit=7.0, layout="up_gate").limit
report: fa.Report = fa.patch(model)
activations: list[fa.Activation] = ["gelu", None, fa.silu, fa.glu.bind(), fa.nn.Softcap(2.0)]
activations += [torch.nn.ELU(), F.silu, torch.relu, functools.partial(F.gelu, approximate="tanh")]
with fa.backend("torch"):
    y = fa.linear_act(x, x, activation=activations[0], layout="up_gate")
lora = fa.LoRA(x, x.T, scale=2)
y = fa.linear_act(x, x, activation="gelu", lora=fa.LoRA(lora.a, lora.b))
y = fa.mlp(x, (x, x), x.T, activation="swiglu", lora_in=(None, lora), lora_out=lora)

@fa.define(layout="interleaved")
def own(gate: torch.Tensor, up: torch.Tensor, *, gain: float) -> torch.Tensor:
    return gain * gate * up

y = own(x, gain=2.0)

fa.swiglu(x, x, limt=7.0)  # call-arg
fa.swiglu(x, layout="gateup")  # arg-type
fa.softcap(x)  # call-arg
fa.silu(x, x)  # call-arg
fa.logaddexp(x)  # call-arg
fa.gelu(x, approximate="erf")  # arg-type
fa.silu(x, precision="high")  # arg-type
fa.silu(x, backend="cuda")  # arg-type
fa.swiglu.bind(limt=7.0)  # call-arg
fa.swiglu.bind(bias=x)  # call-arg
fa.softcap.module()  # call-arg
fa.nn.SwiGLU(limt=7.0)  # call-arg
fa.nn.GELU("erf")  # arg-type
fa.nn.Softcap()  # call-arg
fa.nn.Swiglu()  # attr-defined
fa.backend("cuda")  # arg-type
fa.define(layout="gateup")  # call-overload
fa.nn.MLP(4, 8, activation=3)  # arg-type
fa.LoRA(x)  # call-arg
fa.LoRA(x, x, scale=x)  # arg-type
fa.linear_act(x, x, activation=None, lora=(x, x))  # arg-type
fa.mlp(x, x, x, activation=None, lora_out=(lora, lora))  # arg-type
text: str = fa.silu(x)  # assignment
"""


def test_the_stubs_are_current():
    pytest.importorskip("ruff")
    for path, text in stubs.generate().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python -m tools.stubs`."


def test_no_stub_hides_a_module_from_mypy():
    found = list((ROOT / "fused_act").rglob("*.pyi"))
    assert found
    assert not [path for path in found if path.with_suffix(".py").exists()]


def test_mypy_reports_the_mistakes_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    source, path = example + PROGRAM, tmp_path / "program.py"
    path.write_text(source, encoding="utf-8")
    # With the project's settings it shares the cache of `make lint`.
    result = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True
    )
    reported = re.findall(r"program\.py:(\d+): error: .*\[([a-z-]+)\]$", result.stdout, re.M)
    expected = [
        (str(number), mark[1])
        for number, line in enumerate(source.splitlines(), 1)
        if (mark := re.search(r"\)  # ([a-z-]+)$", line))
    ]
    assert reported == expected, result.stdout + result.stderr


def test_the_layout_type_lists_every_layout():
    assert typing.get_args(Layout) == LAYOUTS


def test_help_shows_an_ops_parameters_and_formula():
    text = pydoc.render_doc(fa.swiglu, renderer=pydoc.plaintext)
    for part in ("limit: float | None = None", "'interleaved'] = 'gate_up'", "silu(g)·u"):
        assert part in text


@pytest.mark.parametrize("name", fa.nn.layers.__all__)
def test_a_layer_has_its_ops_options(name):
    layer = getattr(fa.nn, name)

    def described(target, left_out):
        parameters = inspect.signature(target).parameters.values()
        return [(p.name, p.default, p.annotation) for p in parameters if p.name not in left_out]

    options = described(layer._op, ("x", "up", "bias", "row_scale"))
    assert described(layer, ("inplace", "dim")) == options
    assert ("precision", "accurate", typing.Literal["accurate", "fast"]) in options


def test_a_subclass_of_a_layer_has_its_own_signature():
    class Limited(fa.nn.SwiGLU):
        def __init__(self, bound):
            super().__init__(limit=bound)

    assert list(inspect.signature(Limited).parameters) == ["bound"]
    x = torch.randn(8)
    assert torch.equal(Limited(0.5)(x), fa.swiglu(x, limit=0.5))
