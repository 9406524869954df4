"""The compiler back end under FSDP2 on two gloo ranks, beside the eager model in one process."""

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.compiler_cases import Pass
from tests.ranks import mesh, on_ranks, pools  # noqa: F401

pytest.importorskip("transformers", reason="needs transformers")

from tests.compiled_models import Fused, assert_close, assert_fused, results, tiny


@on_ranks(2)
def test_layers_that_are_compiled_and_then_sharded():
    model, inputs, _ = tiny("llama", "cpu")
    batches = [inputs | {"input_ids": row[None]} for row in inputs["input_ids"]]
    each = [results(model, batch) for batch in batches]
    expected = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
    expected["output"] = each[dist.get_rank()]["output"]

    backend = Pass()
    for layer in model.model.layers:
        layer.compile(backend=backend)
        fully_shard(layer, mesh=mesh(2))
    fully_shard(model, mesh=mesh(2))
    for _ in range(2):  # the second step gathers the weights into memory that was freed
        sharded = results(model, batches[dist.get_rank()])
        whole = {name: t if name == "output" else t.full_tensor() for name, t in sharded.items()}
        assert_close(whole, expected)
    assert_fused(backend.lines, Fused(1))
