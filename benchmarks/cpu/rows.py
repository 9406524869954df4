"""The rows of the CPU's tables, and the steps that each of them times."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.common.closed_forms import Case
from benchmarks.common.page import DOCS
from benchmarks.common.timing import Step, Times, cpu_times, log
from benchmarks.common.workloads import LAYOUTS, Workload, every_op, real_data, training_step
from benchmarks.models.contenders import copies
from benchmarks.pointwise.serving import Routed

LARGE, ONE_TOKEN = (512, 4096), (1, 4096)
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
THREADS = {"1 thread": 1, "2 threads": 2}

# For each kind of step, such as the forward, each contender's.
Steps = dict[str, dict[str, Step]]
# For each dtype and number of threads, the times of those steps.
Figures = dict[str, dict[str, Times]]


def _tensors(workload: Workload, dtype: torch.dtype) -> list[Tensor]:
    """The op's inputs, and then the incoming gradient. It checks the op on them."""
    gate, up, grad = (real_data(workload.shape, i, "cpu").to(dtype) for i in range(3))
    if workload.layout == "interleaved":
        inputs = [torch.stack([gate, up], -1).flatten(-2)]
    elif workload.layout:
        inputs = [torch.cat([gate, up] if workload.layout == "gate_up" else [up, gate], -1)]
    else:
        inputs = [gate, up][: workload.inputs]
    if isinstance(workload, Routed):
        inputs += [0.1 * torch.randn_like(inputs[0][0]), torch.rand(len(gate))]
    if not workload.layout:  # A wrong kernel must not be timed.
        Case(workload.op, **dict(workload.parameters)).check([x[:8] for x in inputs], grad[:8])
    return [*inputs, grad]


@dataclass(frozen=True)
class OpRow:
    workload: Workload
    note: str = ""
    compiled: bool = False
    seconds = 0.3  # for each kind of step, dtype and number of threads

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.workload.label, self.note]))

    def steps(self, dtype: torch.dtype) -> Steps:
        *inputs, grad = _tensors(self.workload, dtype)
        ours = self.workload.contenders() if self.compiled else {"fused_act": self.workload.ours()}
        functions = ours | {"eager": self.workload.eager()}
        leaves = [x.detach().requires_grad_() for x in inputs]
        return {
            "forward": {name: functools.partial(f, *leaves) for name, f in functions.items()},
            "both": {name: training_step(f, inputs, grad) for name, f in functions.items()},
        }


class CallRow(OpRow):
    def steps(self, dtype: torch.dtype) -> Steps:
        *inputs, _ = _tensors(self.workload, dtype)
        functions = {"fused_act": self.workload.ours(), "eager": self.workload.formula()}
        return {"call": {name: functools.partial(f, *inputs) for name, f in functions.items()}}


_EXTREMES: dict[str, Callable[[Tensor], Tensor]] = {
    "huge": lambda x: 50 * torch.randn_like(x),
    "tail": lambda x: torch.empty_like(x).uniform_(-110, -60),
    # GELU's exp(-x²/2) underflows long before σ's exp(x) does.
    "near tail": lambda x: torch.empty_like(x).uniform_(-15, -11),
}


class ExtremeRow(OpRow):
    seconds = 1.0

    def steps(self, dtype: torch.dtype) -> Steps:
        x, *up, grad = _tensors(self.workload, dtype)
        inputs = {"ordinary": x} | {name: make(x) for name, make in _EXTREMES.items()}
        op = self.workload.ours()
        return {"both": {name: training_step(op, [x, *up], grad) for name, x in inputs.items()}}


class Checkpoint(NamedTuple):
    name: str
    loader: str  # a class of transformers'
    batch: tuple[int, int]
    bf16_batch: tuple[int, int]  # smaller, since a CPU may have to emulate those matmuls

    def load(self, dtype: torch.dtype) -> tuple[Any, Tensor]:
        """The model, and a batch of real text."""
        import transformers

        model = getattr(transformers, self.loader).from_pretrained(self.name, dtype=dtype)
        rows, length = self.bf16_batch if dtype == torch.bfloat16 else self.batch
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        text = (DOCS.parent / "README.md").read_text(encoding="utf-8")
        ids = tokenizer(text, truncation=True, max_length=rows * length).input_ids
        return model, torch.tensor(ids).view(rows, length)


@dataclass(frozen=True)
class ModelRow:
    checkpoint: Checkpoint
    training: bool
    seconds = 4.0

    def __str__(self) -> str:
        kind = "training" if self.training else "inference"
        return f"{self.checkpoint.name.rpartition('/')[2]}, {kind}"

    def steps(self, dtype: torch.dtype) -> Steps:
        original, ids = self.checkpoint.load(dtype)
        models, fused = copies(original.train(self.training), ["patched", "stock", "stock again"])
        if not fused:
            raise ValueError(f"{self}: nothing was patched")
        return {"step": {n: functools.partial(self._step, m, ids) for n, m in models.items()}}

    def _step(self, model: Any, ids: Tensor) -> Any:
        with torch.set_grad_enabled(self.training):
            result = model(ids)[0]  # the logits, or the last hidden state
        if not self.training:
            return result
        loss = result.float().square().mean()
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


Row = OpRow | ModelRow

_PLAIN = [w for w in every_op(LARGE) if not w.layout]
# ``every_op`` ends with other values of two ops' parameters.
GATED = [OpRow(w, compiled=True) for w in _PLAIN[:-2] if Case(w.op).gated]
FORMS = [
    *(OpRow(Workload("swiglu", LARGE, layout)) for layout in LAYOUTS[1:]),
    OpRow(Routed("swiglu", LARGE, "gate_up"), "with a bias and row scales"),
]
FRESH_PAGES = OpRow(Workload("swiglu", LARGE), "on fresh pages")
ONE_INPUT = [OpRow(w) for w in _PLAIN if w.inputs == 1]
CALLS = [CallRow(Workload(op, ONE_TOKEN), "one token") for op in ("swiglu", "gelu", "relu")]
EXTREMES = [ExtremeRow(Workload(op, LARGE), "extreme inputs") for op in ("swiglu", "gelu")]
_CHECKPOINTS = (
    Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", (1, 128), (1, 32)),
    Checkpoint("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (4, 128), (2, 64)),
)
MODELS = [ModelRow(each, training) for each in _CHECKPOINTS for training in (False, True)]
ROWS: list[Row] = [*GATED, *FORMS, FRESH_PAGES, *ONE_INPUT, *CALLS, *EXTREMES, *MODELS]


def measure(row: Row) -> Figures:
    figures = {}
    for dtype_name, dtype in DTYPES.items():
        torch.manual_seed(0)
        steps = row.steps(dtype)
        for threads_name, threads in THREADS.items():
            torch.set_num_threads(threads)
            times = {kind: cpu_times(each, row.seconds) for kind, each in steps.items()}
            figures[f"{dtype_name}, {threads_name}"] = times
    log(f"{row}: {figures}")
    return figures
