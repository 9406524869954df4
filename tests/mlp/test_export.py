"""Every form is exported as one op, which trains and loads in a new process."""

import pytest
import torch

from tests.mlp.forms import having, make_twins, over
from tests.mlp.observing import TOLERANCES, assert_near, gradients, seeded, step
from tests.support.calls import is_ours

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


def exported(twins, strict=False):
    twins.stock.eval()
    shapes = [{0: torch.export.Dim("tokens", min=2)}]
    inputs = (twins.input(7),)
    return torch.export.export(twins.ours.eval(), inputs, dynamic_shapes=shapes, strict=strict)


def our_ops(program):
    targets = (node.target for node in program.graph.nodes)
    return [op for op in targets if hasattr(op, "namespace") and is_ours(op)]


def check_it_trains(program, twins):
    x = twins.input(9)
    assert_near(
        seeded(step, program.module(), x), seeded(step, twins.stock, x), TOLERANCES[x.dtype]
    )


def test_an_exported_program_trains(twins):
    program = exported(twins)
    assert len(our_ops(program)) == 1
    check_it_trains(program, twins)


@over([*having("typical"), "lora_recompute", "lora_linear_act", "grouped_mlp"])
@pytest.mark.parametrize("strict", [False, True])
def test_it_trains_once_it_is_saved_or_decomposed(twins, strict, tmp_path):
    program = exported(twins, strict)
    assert len(our_ops(program)) == 1
    torch.export.save(program, tmp_path / "mlp.pt2")
    check_it_trains(torch.export.load(tmp_path / "mlp.pt2"), twins)
    check_it_trains(program.run_decompositions(), twins)


def test_exported_programs_load_in_a_new_process(python, tmp_path):
    ops = {"recompute": "mlp", "linear_act": "linear_act", "lora": "lora_mlp"}
    ops |= {"moe_transposed": "moe", "grouped_mlp_recompute": "grouped_mlp"}
    expected, x = {}, make_twins("pair").input(9).requires_grad_()
    for name, op in ops.items():
        twins = make_twins(name)
        program = exported(twins)
        assert our_ops(program) == [getattr(torch.ops.fused_act, op).default]
        torch.export.save(program, tmp_path / f"{name}.pt2")
        expected[name] = gradients(twins.ours, x, twins.ours(x))["x"]
    torch.save(x, tmp_path / "x.pt")
    program = f"""
        import torch, fused_act
        folder, found = {str(tmp_path)!r}, {{}}
        x = torch.load(folder + "/x.pt")
        for name in {[*ops]}:
            value = torch.export.load(f"{{folder}}/{{name}}.pt2").module()(x)
            (found[name],) = torch.autograd.grad(value.square().sum(), x)
        torch.save(found, folder + "/found.pt")
    """
    python(program)
    assert_near(torch.load(tmp_path / "found.pt"), expected, TOLERANCES[x.dtype])
