"""The errors that a bad LoRA gets, and the calls that have none."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fused_act as fa
from fused_act.ops.mlp.passes import BACKWARD, FORWARD
from fused_act.ops.mlp.whole import ANY_MLP
from tests.support.calls import Calls


def ones(*shape, **options):
    return torch.ones(shape, **options)


def lora(rank=2, inputs=4, outputs=6, scale=1.0, **options):
    return fa.LoRA(ones(rank, inputs, **options), ones(outputs, rank, **options), scale)


def single(first=None, last=None, activation="gelu", x=None):
    x, w_out = ones(3, 4) if x is None else x, ones(5, 6 if activation != "swiglu" else 3)
    return fa.mlp(x, ones(6, 4), w_out, activation=activation, lora_in=first, lora_out=last)


def pair(first, activation="swiglu"):
    return fa.linear_act(ones(3, 4), (ones(6, 4), ones(6, 4)), activation=activation, lora=first)


def raw(op=ANY_MLP, options=None, **changes):
    a, b, _ = lora()
    tensors = {"x": ones(3, 4), "w_in": ones(6, 4), "lora_a_in": a, "lora_b_in": b} | changes
    return op.dispatch([*map(tensors.get, op.fields)], {"activation": "gelu", **(options or {})})


def backward(wanted="grad_x", **changes):
    return raw(BACKWARD, {"wanted": wanted}, **{"grad_value": ones(3, 6)} | changes)


SHAPES = r"a must be \(rank, 4\) and its b \(6, rank\)"
BAD_CALLS = [
    (lambda: single(lora(inputs=5)), ValueError, rf"mlp: the first LoRA's {SHAPES}.*\(2, 5\)"),
    (lambda: single(lora(outputs=3), activation="swiglu"), ValueError, rf"{SHAPES}.*\(3, 2\)"),
    (lambda: single(fa.LoRA(ones(2, 4), ones(6, 3))), ValueError, SHAPES),
    (lambda: single(fa.LoRA(ones(4, 2), ones(2, 6))), ValueError, SHAPES),
    (lambda: single(fa.LoRA(ones(4), ones(6))), ValueError, SHAPES),
    (lambda: single(fa.LoRA(ones(), ones())), ValueError, SHAPES),
    (lambda: single(None, lora()), ValueError, r"last LoRA's a must be \(rank, 6\) and its b \(5,"),
    (lambda: pair((None, lora(outputs=12))), ValueError, f"linear_act: the up LoRA's {SHAPES}"),
    (lambda: single(lora(dtype=torch.int64)), TypeError, "first LoRA's a must be .*int64"),
    (lambda: single(lora(device="meta")), ValueError, "first LoRA's a is on meta"),
    (lambda: single(lora(), x=ones(3, 5)), ValueError, r"x must be \(..., features\)"),
    (lambda: single(lora(), x=ones(3, 4).half()), TypeError, "x is torch.float16 and w_in is"),
    (lambda: pair(lora()), ValueError, "pair of weights takes a pair"),
    (lambda: pair([lora()] * 3), ValueError, "pair of weights takes a pair"),
    (lambda: pair([lora()]), ValueError, "pair of weights takes a pair"),
    (lambda: pair([lora()] * 2, "gelu"), ValueError, "needs a gated activation"),
    (lambda: pair([lora()] * 2, None), ValueError, "needs a gated activation"),
    (lambda: single([lora()] * 2), ValueError, "one first weight takes one LoRA"),
    (lambda: single(tuple(lora())), TypeError, r"must be fa.LoRA\(a, b\), not .*Tensor"),
    (lambda: single(None, tuple(lora())), TypeError, r"must be fa.LoRA\(a, b\), not tuple"),
    (lambda: single(fa.LoRA(ones(2, 4), None)), TypeError, "a LoRA's b must be a tensor"),
    (lambda: single(lora(scale=ones())), TypeError, "scale must be a number, not .*Tensor"),
    (lambda: single(lora(scale=None)), TypeError, "scale must be a number, not NoneType"),
    # The kernels trust what the ops' own checks have passed.
    (lambda: raw(lora_b_in=None), ValueError, "needs both a and b"),
    (lambda: raw(lora_a_up=ones(2, 4), lora_b_up=ones(6, 2)), ValueError, "pair of weights"),
    (lambda: raw(options={"lora_scales": [1.0]}), ValueError, "lora_scales needs a number for"),
    (lambda: raw(options={"lora_dtype": torch.int32}), TypeError, "lora_dtype must be"),
    (lambda: raw(keep_in=ones(3, 5).bool()), ValueError, r"keep_in must be \(3, 4\)"),
    (lambda: raw(keep_in=ones(3, 4)), TypeError, "keep_in must be torch.bool"),
    (lambda: raw(b_out=ones(6)), ValueError, "b_out and a routing need w_out"),
    (lambda: raw(w_in=None), ValueError, "give w_in, or the results"),
    (lambda: raw(base_in=ones(3, 6)), ValueError, "and no weights"),
    (lambda: raw(w_in=None, base_in=ones(2, 6)), ValueError, r"base_in must be \(3, 6\)"),
    (lambda: raw(FORWARD, {"wanted": "y"}), ValueError, "cannot compute 'y'"),
    (lambda: raw(FORWARD, {"wanted": "x"}), ValueError, "cannot compute 'x'"),
    (lambda: raw(FORWARD, {"wanted": "value"}, pre_in=ones(2, 6)), ValueError, "pre_in must be"),
    (lambda: backward("grad_nothing"), ValueError, "cannot compute 'grad_nothing'"),
    (lambda: backward(grad_value=ones(3, 5)), ValueError, r"grad_value must be \(3, 6\)"),
    (lambda: backward(rank_in=ones(3, 2)), ValueError, r"rank_in must be \(3, 8\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, FakeTensorMode])
def test_bad_input(call, error, message, mode):
    with mode(), pytest.raises(error, match=message):
        call()


class Wrapped(torch.Tensor):
    pass


@pytest.mark.parametrize("outputs", [1, 4])
def test_the_last_lora_is_checked_beside_a_weight_of_a_subclass(outputs):
    w_out, last = ones(5, 6).as_subclass(Wrapped), lora(inputs=6, outputs=outputs)
    with pytest.raises(ValueError, match=rf"LoRA's b must be \(5, 2\).*\({outputs}, 2\)"):
        fa.mlp(ones(3, 4), ones(6, 4), w_out, activation="gelu", lora_out=last)


def test_a_lora_of_a_subclass_does_not_broadcast():
    a, b, _ = lora(outputs=1)
    with pytest.raises(ValueError, match=r"LoRA's b must be \(6, 2\)"):
        single(fa.LoRA(a.as_subclass(Wrapped), b))


def test_a_sparse_factor_is_refused():
    with pytest.raises(TypeError, match="to_dense"):
        single(fa.LoRA(ones(2, 4).to_sparse(), ones(6, 2)))


def test_a_back_end_that_cannot_serve_says_so():
    with fa.backend("triton"), pytest.raises(RuntimeError, match=r"needs a CUDA.*'auto'"):
        single(lora())


def test_a_pair_of_none_is_the_plain_op():
    with Calls() as calls:
        pair((None, None))
    assert calls.ours == ["linear_act"]


def test_any_real_number_serves_as_a_scale():
    for scale in (3, np.float32(3), np.float64(3), np.int64(3)):
        assert torch.equal(single(lora(scale=scale)), single(lora(scale=3.0)))
    assert torch.equal(single(fa.LoRA(*lora()[:2])), single(lora(scale=1.0)))


def test_a_lora_pickles_under_its_public_name():
    stored = pickle.dumps(lora(scale=2.0))
    assert b"fused_act.ops" not in stored
    assert torch.equal(single(pickle.loads(stored)), single(lora(scale=2.0)))
