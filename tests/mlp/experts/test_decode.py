"""moe and grouped_mlp on few tokens without gradients, with and without the C++ registry."""

import sys

import pytest
import torch

import fused_act as fa
from tests.mlp.dense.mlps import shifted
from tests.mlp.experts.cases import (
    Mixture,
    assert_same_bits,
    each_op,
    gradient_for,
    poison_unused,
    poisoned_memory,  # noqa: F401
    trainable,
    transposed,
)
from tests.support.environment import HAS_GPU
from tests.support.plans import own_plans

pytestmark = [pytest.mark.dispatch, pytest.mark.usefixtures("on_triton")]


@pytest.mark.parametrize(
    ("mixture", "stored", "biases"),
    [
        (Mixture(), dict, ()),
        (Mixture(form="pair"), dict, ("b",)),
        (Mixture(form="up_gate"), transposed, ("b_out",)),
        (Mixture("moe", "clamped", "interleaved"), transposed, ("b", "b_out")),
        (Mixture("grouped_mlp", "ungated"), dict, ("b", "b_out")),
        (Mixture("grouped_mlp", "own", "interleaved"), dict, ()),
        (Mixture(kind="saves output"), dict, ()),
        (Mixture(kind="learnable"), dict, ()),
        (Mixture(kind="identity"), dict, ()),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_any_activation_and_form(mixture, stored, biases, device):
    mixture.check_inference(stored(mixture.tensors(device, biases=biases)))


def test_other_dtypes(device):
    mixture = Mixture()
    t = mixture.tensors(device, torch.float16)
    mixture.check_inference(t | {"routing": t["routing"].int(), "scale": t["scale"].float() / 3})


@each_op
def test_the_value_is_that_of_a_training_call(op, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    with fa.backend("auto"):
        trained = mixture.ours(trainable(tensors))
    same = mixture.check_inference(tensors) == trained
    assert same.float().mean() > 0.9  # only the order of a GEMM's sum may differ


@pytest.mark.awkward
@pytest.mark.usefixtures("poisoned_memory")
@each_op
@pytest.mark.parametrize("counts", [(16, 0, 17, 1), (0, 0), *[(0, 1), (0, 70)] * HAS_GPU], ids=str)
def test_any_groups_beside_unused_rows(op, counts, device):
    mixture = Mixture(op)
    # Rows count as few only beside many experts.
    tensors = mixture.tensors(device, counts=(*counts, *[0] * 12), unused=30)
    poison_unused(mixture, tensors, gradient_for(tensors))
    mixture.check_inference(tensors)


@pytest.mark.awkward
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1025, 7, 9), (9, 130, 65)], ids=str)
def test_odd_sizes(sizes, device):
    mixture = Mixture()
    mixture.check_inference(mixture.tensors(device, counts=(1, 2), sizes=sizes, top_k=3))


@pytest.mark.awkward
def test_a_plan_serves_no_call_that_differs(device):
    mixture = Mixture()
    t = mixture.tensors(device, counts=(3, 5))
    for tensors in (
        t,
        t | {"x": shifted(t["x"]), "w": shifted(t["w"])},
        t | {name: t[name].repeat_interleave(2, 0)[::2] for name in ("x", "routing", "scale")},
        t | {"scale": t["scale"].float()},
        transposed(t, ["w_out"]),
        mixture.tensors(device, counts=(1, 5)),
        mixture.tensors(device, counts=(3, 1, 4)),
    ):
        mixture.check_inference(tensors)


@pytest.mark.gpu
@pytest.mark.awkward
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8), (520, 10)])
def test_every_token_count_up_to_many(experts, top_k, device):
    mixture = Mixture()
    t = mixture.tensors(device, counts=[3000 // experts] * experts, top_k=top_k, sizes=(264,) * 3)
    for rows in (top_k, 16, 17, 64, 100, 512, 1023, 1024, 1040, 2100):
        few = t | {name: t[name][: -(-rows // top_k)] for name in ("x", "routing", "scale")}
        with fa.backend("auto"):
            first = mixture.check_inference(few)
            assert_same_bits([mixture.ours(few) for _ in range(10)], [first] * 10)


@pytest.mark.native
@each_op
def test_the_registry_has_pythons_bits(op, monkeypatch, device):
    from fused_act.backends.triton import driver
    from tests.kernels import interpreter

    mixture, described, real = Mixture(op), [], driver.raw_kernel
    calls = [mixture.tensors(device, counts=(rows, 2, 4)) for rows in (4, 8)]
    monkeypatch.setattr(driver, "raw_kernel", lambda *each: described.append(each) or real(*each))
    with own_plans():
        native = [mixture.check_inference(tensors) for tensors in calls]
    assert described or (op == "grouped_mlp" and device.type == "cpu")  # Python checks such offsets
    interpreter.refuse_raw_launches(monkeypatch)
    with own_plans():
        assert_same_bits([mixture.ours(tensors) for tensors in calls], native)


@pytest.mark.gpu
@pytest.mark.native
@each_op
def test_the_registry_launches_without_python(op, device):
    mixture, files = Mixture(op), set()
    tensors = mixture.tensors(device)
    with fa.backend("auto"):
        mixture.ours(tensors)
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            mixture.ours(tensors)
        finally:
            sys.setprofile(None)
    assert any(file.startswith(fa.__path__[0]) for file in files)
    assert not [file for file in files if "triton" in file or "launches" in file]
