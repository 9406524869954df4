"""When a name of torch is gone or has changed, that costs speed and one warning."""

import re
import warnings

import pytest
import torch

import fused_act as fa
from fused_act.internals.optional import Integration, look_up

INTACT = """
import warnings, torch
from unittest import mock

caught = []
warnings.simplefilter("always")
warnings.showwarning = lambda message, *_, **__: caught.append(str(message))
import fused_act as fa
"""
WARNINGS = """
print([text.partition(",")[0] for text in caught if text.startswith("fused_act")])
"""
COMPILE = """
import torch._functorch.config, torch._inductor.config
# No cached graph may stand in for the compilation. The C++ is cached by its source, so it may stay.
torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
x = torch.tensor([-1.0, 3.0], device="{device}", requires_grad=True)
cube = fa.define(lambda x: x * x * x, name="cube")
value = torch.compile(lambda x: fa.reglu(x + 1, cube(x)) * 2, fullgraph=True)(x)
value.sum().backward()
print(value.tolist(), x.grad.tolist())

from torch._functorch.partitioners import pointwise_ops
from torch._inductor.decomposition import select_decomp_table
ours = [op for op in (*select_decomp_table(), *pointwise_ops()) if "fused_act" in str(op)]
# torch itself lists every composite op, and so those of earlier releases.
is_composite = lambda op: op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
print([op for op in ours if not is_composite(op)])
"""
COMPILED = ["[-0.0, 216.0] [0.0, 270.0]", "[]", "['fused_act cannot work with Inductor']"]


def without(path):
    return f"from tests.integrations.private_names import hide\nhide({path!r}){INTACT}"


# Without one of these, the code that reads the others still runs. So one process may lack them all.
INDEPENDENT = (
    *("Dynamo's frames", "Dynamo's back ends", "Dynamo's DDPOptimizer", "torch.func's switch"),
    *("the removal of an op", "TorchScript's tracer", "functionalization", "implicit_replication"),
    *("torch's raw CUDA streams", "the SM carve-out", "torch's decompositions"),
)


def test_each_private_name_may_be_missing(python):
    """The first name of an integration stands for the others, as the next test shows."""
    firsts = {each.message: each.paths[0] for each in Integration.every if each.paths}
    together = [firsts[text] for name in INDEPENDENT for text in firsts if f"with {name}," in text]
    assert len(together) == len(INDEPENDENT)
    groups = [together, *([path] for path in firsts.values() if path not in together)]
    program = f"""
        from tests.integrations.private_names import failures
        assert not (failed := failures({groups})), failed
    """
    python(program, CUDA_VISIBLE_DEVICES="", TORCHINDUCTOR_COMPILE_THREADS=1)


def test_an_integration_has_all_of_its_names_or_none(monkeypatch):
    declared = [each.paths for each in Integration.every]
    monkeypatch.setattr(Integration, "every", [])
    for paths in declared:
        for gone in paths:
            part = Integration(
                "a part", "it does less", *(p + "_gone" * (p == gone) for p in paths)
            )
            with pytest.warns(RuntimeWarning, match="a part") as caught:
                found = [part.get(re.split("[.:]", path)[-1], "stand-in") for path in paths]
            assert (set(found), len(caught)) == ({"stand-in"}, 1)


def test_this_torch_has_every_private_name():
    optional = "torch._C:_cuda" if torch.version.cuda is None else ()
    for path in (path for each in Integration.every for path in each.paths):
        if not path.startswith(optional):
            look_up(path)
    assert [each.message for each in Integration.every if each.paths and not each.active] == []


@pytest.mark.parametrize("name", ["make_fallback", "make_pointwise"])
def test_inductor_fails_after_the_built_ins_are_registered(name, python, device):
    """The first as another op is defined, and the second in the middle of a compilation."""
    start = f"""{INTACT}
import torch._inductor.lowering
mock.patch("fused_act.integrations.inductor.codegen.{name}", side_effect=TypeError).start()
"""
    assert python(start + COMPILE.format(device=device) + WARNINGS).splitlines() == COMPILED


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("torch._dynamo.guards:install_guard", "Dynamo's guards"),
        ("torch._inductor.config:unsafe_marked_cacheable_functions", "torch.compile's cache keys"),
    ],
)
def test_a_redefinition_reaches_compiled_code_without_a_name(path, part, python):
    program = """
function = torch.compile(lambda x: fa.linear_act(x, x, activation=op), backend="aot_eager")
for formula in (lambda x: 2 * x, lambda x: 3 * x):
    op, x = fa.define(formula, name="scaled"), torch.ones(1, 2, requires_grad=True)
    print(torch.autograd.grad(function(x), x)[0].tolist())
"""
    assert python(without(path) + program + WARNINGS).splitlines() == [
        "[[4.0, 4.0]]",
        "[[6.0, 6.0]]",
        str([f"fused_act cannot work with {part}"]),
    ]


def test_onnx_export_without_the_mode_of_functionalization(python):
    for package in ("onnxscript", "onnxruntime"):
        pytest.importorskip(package, reason=f"needs {package}")
    program = """
model, x = fa.nn.GatedMLP(8, 16).eval(), torch.randn(3, 8)
torch.testing.assert_close(torch.onnx.export(model, (x,), verbose=False)(x)[0], model(x))
"""
    start = without("torch._subclasses.functional_tensor:FunctionalTensorMode")
    assert python(start + program + WARNINGS) == "['fused_act cannot work with functionalization']"


def test_the_flop_counter_refuses_a_formula(python):
    start = (
        """
import wrapt
wrapt.register_post_import_hook(
    lambda counter: setattr(counter, "register_flop_formula", None), "torch.utils.flop_counter"
)
"""
        + INTACT
    )
    program = """
import torch.utils.flop_counter
x = torch.ones(2, 2)
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    x @ x
function = torch.compile(lambda x: fa.linear_act(x, x, activation="relu_sq"), backend="aot_eager")
print(counter.get_total_flops(), function(x).unique().item())
"""
    assert python(start + program + WARNINGS).splitlines() == [
        "16 4.0",
        "['fused_act cannot work with FlopCounterMode']",
    ]


def test_dtensor_fails_after_the_built_ins_are_registered(python):
    program = """
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor, init_device_mesh

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = torch.full((2, 2), 3.0)
spread = distribute_tensor(x, init_device_mesh("cpu", (1,)))
print(fa.relu_sq(spread).to_local().unique().item())

del torch.library.register_torch_dispatch
double = fa.define(lambda x: 2 * x, name="doubled")
function = torch.compile(lambda x: fa.linear_act(x, x, activation=double), backend="aot_eager")
print(function(x).unique().item(), (spread + spread).to_local().unique().item())
try:
    fa.relu_sq(spread)
except (NotImplementedError, RuntimeError) as error:
    print("sharding strategy" in str(error))
dist.destroy_process_group()
"""
    assert python(INTACT + program + WARNINGS).splitlines() == [
        "9.0",
        "36.0 6.0",
        "True",
        str([f"fused_act cannot work with {part}" for part in ("torch.onnx.export", "DTensor")]),
    ]


@pytest.mark.gpu
def test_a_launch_without_the_raw_stream(kernel_backend, python):
    program = """
x = torch.full((2,), 3.0, device="cuda")
print(fa.relu_sq(x).tolist(), fa.reglu(x).tolist())
"""
    variables = {"FUSED_ACT_BACKEND": kernel_backend, "FUSED_ACT_NATIVE": 0}
    start = without("torch._C:_cuda_getCurrentRawStream")
    assert python(start + program + WARNINGS, **variables).splitlines() == [
        "[9.0, 9.0] [9.0]",
        """["fused_act cannot work with torch's raw CUDA streams"]""",
    ]


def test_registrations_are_undone_in_reverse_even_if_warnings_raise():
    integration, undone = Integration("a part", "it does less"), []
    for undo in (lambda: undone.append(1), lambda: 1 / 0, lambda: undone.append(2)):
        integration.on_failure(undo)
    assert integration.attempt(fa.relu, torch.ones(())) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match=r"a part, so it does less \(AttributeError"):
            integration.attempt(getattr, torch, "_gone")
        assert integration.attempt(undone.append, 3) is None
    assert undone == [2, 1]
