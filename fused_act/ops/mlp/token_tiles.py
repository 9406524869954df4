"""Bounds the memory of a pass that keeps no intermediate, by running it on tiles of tokens.

Each tile runs the usual program. It writes its own rows of y or of x's gradient, and adds its share
of every other gradient to a total in float32, which is rounded once.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fused_act.backends import devices
from fused_act.backends.aten_grouped import wide
from fused_act.backends.launches import largest
from fused_act.backends.program import Run, bucket_of
from fused_act.ops.mlp.call import MlpCall
from fused_act.ops.mlp.checks import check_offsets
from fused_act.ops.mlp.programs import follows_tokens, least_rank
from fused_act.ops.plans import Arguments, Plan

# A tile's intermediates. A GPU needs large GEMMs to fill its last wave.
BYTES_ON_A_GPU, BYTES_ELSEWHERE = 560 * 2**20, 64 * 2**20
# Each tile reads every weight, and reads and writes its total. Fewer rows would wait for that.
LEAST_ROWS_OF_A_WEIGHT = 2048
STEP = 128  # tokens. So tiles are aligned, and all counts of a bucket have as many tiles.


def tokens_of_a_tile(call: MlpCall[Tensor]) -> int | None:
    """None if the call runs whole."""
    sizes, size = call.sizes, call.dtype.itemsize
    # A channel's parameter follows one of x's dimensions, and a tile has only one.
    if not call.is_self_contained or any(r.one_per == "channel" for r in call.parameter_roles):
        return None
    row = 2 * sizes.firsts * sizes.width if "grad_y" in call.tensors else sizes.n
    if call.is_routed:
        row += sizes.n + max(sizes.features, sizes.outputs)
    top_k, experts = math.prod(sizes.top_k), math.prod(sizes.stack)
    if not (token_bytes := row * top_k * size) or not experts:
        return None
    budget = BYTES_ON_A_GPU if (is_gpu := call.device.type == "cuda") else BYTES_ELSEWHERE
    tokens = max(budget // token_bytes, LEAST_ROWS_OF_A_WEIGHT * experts // top_k)
    # With a tile of rows for each SM, a GEMM of any width has whole waves.
    wave = STEP * (devices.processors_of(call.device) if is_gpu and not call.is_routed else 1)
    tokens = max(tokens - tokens % (wave if tokens > wave else STEP), STEP)
    summed = sum(math.prod(call.shape_of(name)) for name in call.wanted if not least_rank(name))
    spared = (largest(bucket_of(math.prod(sizes.leading))) - tokens) * token_bytes
    return tokens if spared > summed * (wide(call.dtype).itemsize - size) else None


def plan(
    call: MlpCall[Tensor], names: Sequence[str], plan_of: Callable[[MlpCall[Tensor]], Run]
) -> Plan | None:
    """``names`` are those of the flat tensors. The plan holds none of this call's."""
    if (size := tokens_of_a_tile(call)) is None:
        return None
    leading, wanted, device = call.sizes.leading, call.wanted, call.device
    tiling = _TokenTiles(names, leading, size, call.presorted)
    runs: dict[int, Run] = {}
    for rows, inputs in tiling.tiles([*map(call.tensors.get, names)]):
        if (count := rows.stop - rows.start) not in runs:
            tensors = {name: each for name, each in zip(names, inputs) if each is not None}
            sizes = call.sizes._replace(leading=(count,))
            runs[count] = plan_of(
                dataclasses.replace(call, tensors=tensors, sizes=sizes, is_tile=True)
            )
    models = dataclasses.replace(call, device=torch.device("meta")).allocate()

    def new(name: str, model: Tensor) -> Tensor:
        if least_rank(name):
            return torch.empty_like(model, device=device)
        return torch.zeros_like(model, dtype=wide(model.dtype), device=device)

    def add_up(tensors: Arguments, outputs: Sequence[Tensor]) -> None:
        for rows, inputs in tiling.tiles(tensors):
            # The program adds to a weight's total itself, and returns its shares of the small ones.
            targets = [
                tiling.flat(t)[rows] if least_rank(name) else t if "_w_" in name else None
                for name, t in zip(wanted, outputs)
            ]
            shares = runs[rows.stop - rows.start](inputs, targets)
            for total, share, target in zip(outputs, shares, targets):
                if target is None:
                    total.add_(share)

    def run(tensors: Arguments) -> list[Tensor]:
        add_up(tensors, outputs := [*map(new, wanted, models)])
        for i, model in enumerate(models):  # one by one, so that each total is freed at once
            outputs[i] = outputs[i].to(model.dtype)
        return outputs

    return run


@dataclasses.dataclass(frozen=True)
class _TokenTiles:
    names: Sequence[str]
    leading: Sequence[int]
    size: int
    presorted: bool

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(self.leading), *tensor.shape[len(self.leading) :])

    def tiles(self, tensors: Arguments) -> Iterator[tuple[slice, list[Tensor | None]]]:
        """Each one's rows and inputs."""
        whole = {name: each for name, each in zip(self.names, tensors) if each is not None}
        by_token = {name: self.flat(t) for name, t in whole.items() if follows_tokens(name, t)}
        # A parameter's gradient has its dtype.
        whole |= {n: t.to(wide(t.dtype)) for n, t in whole.items() if n.startswith("learnable")}
        if self.presorted:
            check_offsets(whole["routing"], whole["x"])
        for start in range(0, tokens := len(by_token["x"]), self.size):
            rows = slice(start, min(start + self.size, tokens))
            own = whole | {name: each[rows] for name, each in by_token.items()}
            if self.presorted:
                own["routing"] = whole["routing"].clamp(rows.start, rows.stop) - start
            yield rows, [*map(own.get, self.names)]
