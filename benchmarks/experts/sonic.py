"""SonicMoE as released, except that a short search picks each GEMM's tile.

Its launches can take a slow host longer than its kernels take the GPU, so it is timed in graphs.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from benchmarks.common.quack_tiles import GROUPED_TILES, Tile
from benchmarks.common.timing import gpu_times, log, side_stream
from benchmarks.experts.contenders import Contender, Forward, with_backward
from benchmarks.experts.inputs import Inputs, Shape, plain

# Block of columns, block of top-k and warps, for its sum over top-k.
_SUMS = ((2048, 2, 8), (2048, 1, 4), (1024, 4, 4), (1024, 8, 4))

Usable = Collection[tuple[str, Tile]]  # a GEMM's name, and a tile that it has run with
_Launch = Callable[[Tile], Any]


def _own_form(t: Inputs) -> Forward:
    """Its layer from after the router, on interleaved weights."""
    import sonicmoe.functional as sonic

    (tokens, top_k), experts, swiglu = t.ids.shape, len(t.w_in), sonic.ActivationType.SWIGLU

    def forward() -> Tensor:
        sizes = experts, experts + 1, *[tokens * top_k] * 3
        counts, offsets, *maps = (t.x.new_empty(size, dtype=torch.int32) for size in sizes)
        sonic.TC_topk_router_metadata_triton(t.ids.int(), experts, counts, offsets, *maps)
        w_in, w_out = t.w_in.permute(1, 2, 0), t.w_out.permute(1, 2, 0)
        routing, inference = (top_k, *maps, None, False, swiglu), False
        first = t.x, w_in, None, offsets, tokens * top_k, *routing, inference, False
        second = w_out, None, t.weights.float(), offsets, tokens, *routing
        return sonic._DownProjection.apply(*sonic._UpProjection.apply(*first), *second)

    return forward


def _transformers_form(t: Inputs) -> Forward:
    """Its function for any routing, on weights with the gate's rows first."""
    import sonicmoe.functional as sonic

    def forward() -> Tensor:
        tokens = torch.arange(len(t.x), dtype=torch.int32, device=t.x.device)
        return sonic.moe_general_routing_inputs(
            *(t.x, t.weights.flatten(), tokens[:, None].expand_as(t.ids).flatten()),
            *(t.ids.flatten().int(), t.w_in.permute(1, 2, 0), None, t.w_out.permute(1, 2, 0), None),
            E=len(t.w_in),
            stream_id=None,
            activation_type=sonic.ActivationType.SWIGLU,
            is_inference_mode_enabled=False,
            concat_layout=True,
        )[0]

    return forward


OWN_FORM = "SonicMoE, interleaved"
FORMS: dict[str, Contender] = {OWN_FORM: _own_form, "SonicMoE, packed": _transformers_form}


def _intercept(run: Callable[[str, _Launch, dict[str, Any]], Any]) -> None:
    """From now on, each of SonicMoE's GEMMs goes to `run`, with its name and its options."""
    import triton
    from quack import gemm_interface as quack
    from quack.autotuner import AutotuneConfig
    from sonicmoe.functional import backward, forward, reduction_over_k_gather

    def plain_gemm(*operands: Any, config: Any, **options: Any) -> Any:
        # It takes no configuration, but its autotuner does not time a lone one.
        quack.gemm_tuned.configs = [AutotuneConfig(config=config)]
        return quack.gemm(*operands, **options)

    def call(name: str, gemm: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        if "cu_seqlens_k" in options:
            name = "dw_out" if options["out"].stride(2) == 1 else "dw_in"
        name += " packed" * bool(options.get("concat_layout"))

        def launch(tile: Tile) -> Any:
            return gemm(*operands, config=tile.config(), **options)

        return run(name, launch, options)

    forward.gemm_gated = functools.partial(call, "in", quack.gemm_gated)
    forward.gemm = functools.partial(call, "out", plain_gemm)
    backward.gemm_dgated = functools.partial(call, "dact", quack.gemm_dgated)
    backward.gemm = functools.partial(call, "dx", plain_gemm)

    sums = reduction_over_k_gather.token_gather_sum_kernel
    sums.configs = [
        triton.Config({"BLOCK_H": columns, "BLOCK_K": choices}, num_warps=warps, num_stages=4)
        for columns, choices, warps in _SUMS
    ]
    sums.early_config_prune = None
    sums.do_bench = lambda step, quantiles: [gpu_times([{0: step}], 3)[0]] * len(quantiles)


def compile_ahead(form: str, shape: Shape, tile: Tile | None) -> Usable:
    """Runs its Triton kernels, and each GEMM that takes the tile. The results mean nothing."""
    usable = []

    def attempt(name: str, launch: _Launch, options: dict[str, Any]) -> Any:
        if tile and (options.get("A_idx") is None or tile.cluster_n == 1):  # as a gather needs
            try:
                launch(tile)
                usable.append((name, tile))
            except Exception as error:
                log(f"SonicMoE's {name} has no tile {tile}: {str(error)[:200]}")
        return None, None, options.get("colvec_scale")  # all that SonicMoE reads of a result

    _intercept(attempt)
    with side_stream():
        inputs = plain(shape, "cuda")
        with_backward(FORMS[form](inputs), inputs)()
    torch.cuda.synchronize()
    return usable


def search_anew(usable: Usable) -> dict[str, Tile]:
    """Each GEMM's next call times its tiles. The fastest stays, and enters the returned dict."""
    fastest: dict[str, Tile] = {}

    def run(name: str, launch: _Launch, options: dict[str, Any]) -> Any:
        if name not in fastest:
            steps = {t: functools.partial(launch, t) for t in GROUPED_TILES if (name, t) in usable}
            if not steps:
                raise RuntimeError(f"no tile compiled for its GEMM {name!r}")
            times = gpu_times([steps], turns=3)
            log(f"SonicMoE's {name}: " + ", ".join(f"{t} {us:.0f}" for t, us in times.items()))
            fastest[name] = min(times, key=times.__getitem__)
        return launch(fastest[name])

    _intercept(run)
    return fastest
