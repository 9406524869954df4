"""``torch.compile(backend="fused_act")``: Inductor, after one pass that fuses the graph's MLPs."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fused_act.internals import pytorch


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    from fused_act.compiler import fusion_pass  # it imports SymPy, which takes a second

    with pytorch.inductor(mode, options) as (compile_with_inductor, cuda_graphs):
        pytorch.GRAPHS.attempt(fusion_pass.fuse, module, cuda_graphs)
        return compile_with_inductor(module, example_inputs)


# torch.compiler.reset calls it, to free the CUDA graphs.
compile_graph.reset = lambda: pytorch.reset_inductor()  # type: ignore[attr-defined]

pytorch.offer_backend("fused_act", f"{__name__}:compile_graph")
