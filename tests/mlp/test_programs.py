"""One program serves a bucket of token counts, in Python and in the registry alike."""

import json
import math

import pytest
import torch

import fused_act as fa
from fused_act.backends import registry
from fused_act.backends.launches import largest
from fused_act.backends.program import bucket_of
from fused_act.ops.mlp import programs
from fused_act.ops.mlp.passes import MlpOp
from tests.mlp.forms import having, over, over_in_16_bits
from tests.mlp.observing import TOLERANCES, assert_alike, assert_near, gradients, seeded, step
from tests.support.environment import HAS_GPU, KERNEL_BACKENDS
from tests.support.plans import own_plans, python_alone

pytestmark = pytest.mark.dispatch
ONE_BUCKET = [(40,), (3, 11), (64,), (2, 1, 25)]


def infer(module, x):
    with torch.no_grad():
        return module(x)


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *each: calls.append(name) or real(*each))
    return calls


def check_one_bucket(twins, observe, monkeypatch):
    inputs = [twins.input(*leading) for leading in ONE_BUCKET]
    with own_plans():
        results = [seeded(observe, twins.ours, inputs[0])]
        written = count_calls(monkeypatch, programs, "write")
        run_by_python = count_calls(monkeypatch, MlpOp, "run")
        results += [seeded(observe, twins.ours, x) for x in inputs[1:]]
    assert not written
    if registry.load().module and not twins.form.has("learnable"):
        assert not run_by_python
    # Whichever count comes first, and whoever runs the program.
    with python_alone():
        assert_near([seeded(observe, twins.ours, x) for x in inputs[::-1]], results[::-1], 0)
    for x in inputs:
        assert_alike(twins, observe, TOLERANCES[torch.bfloat16], x)


def test_a_bucket_starts_and_ends_with_counts_of_its_own():
    for tokens in range(3000):
        first = bucket_of(tokens)
        assert first <= tokens <= largest(first)
        assert bucket_of(int(first)) == bucket_of(largest(first)) == first


each_mode = pytest.mark.parametrize("observe", [infer, step], ids=["inference", "training"])


@each_mode
@over_in_16_bits()
def test_a_new_token_count_writes_no_program(twins, observe, monkeypatch):
    check_one_bucket(twins.to(torch.bfloat16), observe, monkeypatch)


@over_in_16_bits()
def test_nor_does_it_under_autocast(twins, monkeypatch):
    def observe(module, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            value = module(x)
        return gradients(module, x, value)

    check_one_bucket(twins, observe, monkeypatch)


@each_mode
@over([*having("typical", but=["adapted"] * (not HAS_GPU)), "grouped_mlp"])  # slow to interpret
@pytest.mark.parametrize("kernels", ["on_triton", "on_hoppers_gemm"])
def test_our_kernels_follow_the_token_count(twins, observe, kernels, request, monkeypatch):
    request.getfixturevalue(kernels)
    check_one_bucket(twins.to(torch.bfloat16), observe, monkeypatch)


@over([*having("typical"), "ungated", "moe_transposed", "grouped_mlp"])
@pytest.mark.parametrize("backend", ["auto", *KERNEL_BACKENDS * HAS_GPU])
def test_both_ends_of_a_bucket_in_any_dimensions(twins, backend):
    def observe(module, x):
        found = step(module, x) | {"inferred": infer(module, x)}
        ends = [found[name].flatten(0, -2)[-3:] for name in ("value", "inferred", "x")]
        return found, ends

    twins = twins.to(torch.bfloat16)
    edges = [(1, 1), (16,), (32,), (17,), (33,), (8, 8), (65, 1), (96,), (1, 225), (256,)]
    for leading in [*edges, (1024,), (993,), (5, 205), (1152,)]:
        with fa.backend(backend):
            assert_alike(twins, observe, 0.12, twins.input(*leading))


@pytest.mark.gpu
def test_the_persistent_gemm_leaves_the_carved_out_processors_free(on_hoppers_gemm, tmp_path):
    x, weight = torch.randn(2, 4096, 512, device="cuda", dtype=torch.bfloat16)
    processors = torch.cuda.get_device_properties().multi_processor_count

    def run():
        with torch.profiler.profile() as profile:
            value = fa.linear_act(x, weight, activation="gelu")
            torch.cuda.synchronize()
        profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))
        events = json.loads(trace.read_text())["traceEvents"]
        (grid,) = (each["args"]["grid"] for each in events if each.get("cat") == "kernel")
        return value, math.prod(grid)

    expected, programs_before = run()
    torch._C._set_sm_carveout_experimental(20)
    try:
        value, programs_after = run()
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert programs_after <= processors - 20 < programs_before == run()[1]
    torch.testing.assert_close(value, expected)
