"""``torch.compile(backend="fused_act")``: Inductor, after one pass that fuses the graph's MLPs."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fused_act.internals import pytorch
from fused_act.internals.optional import Integration

_NAME = "fused_act"
_REGISTRATION = Integration("Dynamo's back ends", f"backend={_NAME!r} needs the installed package")
_PASS = Integration("Dynamo's graphs", f"backend={_NAME!r} is plain Inductor")


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    from fused_act.compiler import fusion_pass  # it imports SymPy, which takes a second

    with pytorch.inductor(mode, options) as (compile_with_inductor, cuda_graphs):
        _PASS.attempt(fusion_pass.fuse, module, cuda_graphs)
        return compile_with_inductor(module, example_inputs)


# torch.compiler.reset calls it, to free the CUDA graphs.
compile_graph.reset = lambda: pytorch.reset_inductor()  # type: ignore[attr-defined]

_REGISTRATION.when_imported(
    pytorch.DYNAMO_BACKENDS,
    lambda registry: pytorch.offer_backend(registry, _NAME, f"{__name__}:compile_graph"),
)
