"""The rows of the part `experts`, and how each is checked and measured."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from benchmarks.common.meters import busy_times, finish, mebibytes, wall_timer
from benchmarks.common.timing import Step, Times, gpu_times, log, medians, side_stream
from benchmarks.experts import inputs as experts_inputs
from benchmarks.experts import sonic as experts_sonic
from benchmarks.experts.contenders import (
    Contender,
    compiled_transformers,
    dense_gemms,
    ours,
    transformers_experts,
    with_backward,
)
from benchmarks.experts.inputs import Inputs, Shape, check, plain, reference

OURS, LIMIT, FLOOR = "fused_act", "limit", "floor"
TIME, PEAK = "time", "peak"
_DECODE_STEPS = 8


@dataclasses.dataclass
class Run:
    """How to measure one row, and what came of it: `figures[quantity][contender]`."""

    device: str
    turns: int
    sonic_tiles: experts_sonic.Usable = ()
    figures: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    interruption: str = ""

    def note(self, quantity: str, values: Mapping[str, float]) -> None:
        self.figures.setdefault(quantity, {}).update(values)

    @contextlib.contextmanager
    def attempt(self, contender: str) -> Iterator[None]:
        try:
            yield
            finish(self.device)
        except Exception as error:
            self.failures[contender] = _reported(error)
            finish(self.device)  # raises if the failure has left the GPU unusable


class Row(NamedTuple):
    table: str
    name: str
    shape: Shape
    measure: Callable[[Shape, Run], None]

    def __str__(self) -> str:
        return f"{self.table}: {self.name}"


def _reported(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _without_the_host(rotation: Sequence[Mapping[str, Step]], run: Run) -> Times:
    if run.device != "cuda":
        return busy_times(rotation[0], run.device, run.turns)
    return gpu_times(rotation, run.turns)


def _training(shape: Shape, run: Run) -> None:
    given, tiles = plain(shape, run.device), {}
    entries: dict[str, tuple[Contender, Inputs]] = {
        OURS: (ours, given),
        "transformers": (transformers_experts, given),
    }
    if run.device == "cuda":
        entries["transformers, compiled"] = compiled_transformers, given
    if run.sonic_tiles:
        with run.attempt("SonicMoE"):
            tiles = experts_sonic.search_anew(run.sonic_tiles)
            own = {experts_sonic.OWN_FORM: experts_inputs.interleaved(given)}
            entries |= {n: (form, own.get(n, given)) for n, form in experts_sonic.FORMS.items()}
    steps, references = {LIMIT: dense_gemms(shape, given)}, {}
    for name, (contender, inputs) in entries.items():
        if name in run.failures:
            continue
        with run.attempt(name):
            if id(inputs) not in references:
                references[id(inputs)] = reference(inputs)
            step = with_backward(contender(inputs), inputs)
            check(inputs, step(), references[id(inputs)])
            results = sum(t.nbytes for t in (inputs.grad, *inputs.leaves().values())) / 2**20
            run.note(PEAK, {name: max(mebibytes(step, run.device)[1] - results, 0)})
            steps[name] = step
    run.note(TIME, _without_the_host([steps], run))
    if tiles:
        log("SonicMoE's tiles: " + ", ".join(f"{name} {tile}" for name, tile in tiles.items()))


def _floor(calls: list[Inputs], run: Run) -> float:
    """The time to read the experts that a call touches, at the better of two measured rates."""
    w_in, w_out = calls[0].w_in.detach(), calls[0].w_out
    spare = torch.empty_like(w_in)
    probes = {1: w_in.view(torch.float32).sum, 2: lambda: spare.copy_(w_in)}  # by their passes
    rate = max(n * w_in.nbytes / time for n, time in busy_times(probes, run.device, 3, 20).items())
    touched = sum(len(call.ids.unique()) for call in calls) / len(calls)
    return touched * (w_in[0].nbytes + w_out[0].nbytes) / rate


def _decode(shape: Shape, run: Run) -> None:
    calls = experts_inputs.decode_steps(shape, run.device, _DECODE_STEPS)
    exact = reference(calls[0])
    contenders: dict[str, Contender] = {OURS: ours} | {
        f"transformers, {name}": functools.partial(transformers_experts, implementation=name)
        for name in ("grouped_mm", "batched_mm")
    }
    run.note(TIME, {FLOOR: _floor(calls, run)})
    with torch.no_grad():
        for name in [name for name in contenders if name not in run.failures]:
            with run.attempt(name):
                steps = [contenders[name](call) for call in calls]
                check(calls[0], {"value": steps[0]()}, exact)
                run.note(TIME, _without_the_host([{name: step} for step in steps], run))


def _model_steps(names: list[str], device: str, whole: bool = True) -> dict[str, Step]:
    from benchmarks.models import contenders as model_contenders
    from benchmarks.models import steps as model_steps  # which import transformers
    from benchmarks.models.cases import Case

    full = model_steps.Scale.FULL if whole else model_steps.Scale.ONE_LAYER
    scale = full if device == "cuda" else model_steps.Scale.TINY
    case = Case("Qwen3", model_steps.qwen3_moe_training, turns=0)
    return model_contenders.contenders(case, names, scale, device)


def _model(shape: Shape, run: Run) -> None:
    names = ["stock", *["patched"] * ("patched" not in run.failures)]
    built, steps = _model_steps(names, run.device), {}
    expected = built["stock"]()
    for name, step in built.items():
        with run.attempt(name):
            # The second layer's router has near ties, and a rounding moves those tokens.
            errors = [(a - b).norm().float() / b.norm() for a, b in zip(step(), expected)]
            if not (error := float(torch.stack(errors).max())) < 0.5:
                raise ValueError(f"a wrong loss or gradient, with a relative error of {error:.3g}")
            run.note(PEAK, {name: mebibytes(step, run.device)[1]})
            steps[name] = step
    run.note(TIME, medians({n: wall_timer(s, run.device) for n, s in steps.items()}, run.turns))


_QWEN = Shape(16384, 2048, 768, 128, 8)
ROWS = (
    Row("training", "Qwen3-30B-A3B", _QWEN, _training),
    Row("training", "Qwen3-Next", Shape(16384, 2048, 512, 512, 10), _training),
    Row("training", "gpt-oss-20b", Shape(16384, 2880, 2880, 32, 4), _training),
    Row("training", "Mixtral", Shape(8192, 4096, 14336, 8, 2), _training),
    *(Row("decode", f"batch of {n}", _QWEN._replace(tokens=n), _decode) for n in (1, 8, 64)),
    Row("model", "two layers of Qwen3-30B-A3B", _QWEN, _model),
)


def measure(row: Row, run: Run) -> Run:
    """Whatever stops it, it returns the figures that it has."""
    run.interruption = ""
    try:
        with side_stream(run.device):
            row.measure(row.shape, run)
    except Exception as error:
        run.interruption = _reported(error)
    return run


def compile_ours(row: Row) -> None:
    """Fills the caches on disk with the kernels of fused_act that the row needs."""
    if row.table == "model":
        _model_steps(["patched"], "cuda", whole=False)["patched"]()
        return
    inputs = plain(row.shape, "cuda")
    if row.table == "training":
        with_backward(ours(inputs), inputs)()
    else:
        torch.no_grad()(ours(inputs))()


def compile_transformers(shape: Shape) -> None:
    inputs = plain(shape, "cuda")
    with_backward(compiled_transformers(inputs), inputs)()
