"""``torch.compile(backend="fused_act")``: Inductor, after one pass that fuses the graph's MLPs."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fused_act.internals import dynamo

_Compiler = Callable[[GraphModule, Sequence[object]], object]


def compile_graph(module: GraphModule, example_inputs: Sequence[object], **settings: Any) -> object:
    if dynamo.is_cut_for_ddp(module):
        _warn_of_pieces()
    return _fuse_and_compile(lambda compiler: compiler, module, example_inputs, **settings)


def _fuse_and_compile(
    cut: Callable[[_Compiler], _Compiler],
    module: GraphModule,
    example_inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,  # a label for torch's own logs
) -> object:
    """DDP's cuts come after the pass, so they fall between MLPs and never through one."""
    from fused_act.compiler import fusion_pass  # it imports SymPy, which takes a second

    with dynamo.inductor(mode, options) as (compile_with_inductor, cuda_graphs):
        dynamo.GRAPHS.attempt(fusion_pass.fuse, module, cuda_graphs)
        return cut(compile_with_inductor)(module, example_inputs)


@functools.cache
def _warn_of_pieces() -> None:
    warnings.warn(
        "DDP has cut the graph before fused_act saw it, and an MLP that is cut is not fused whole. "
        'Pass backend="fused_act" itself to torch.compile, or call fa.patch(model) first.',
        stacklevel=1,
    )


# torch.compiler.reset calls it, to free the CUDA graphs.
compile_graph.reset = dynamo.reset_inductor  # type: ignore[attr-defined]

dynamo.offer_backend("fused_act", f"{__name__}:compile_graph")
dynamo.compile_before_ddp_cuts(compile_graph, _fuse_and_compile)
