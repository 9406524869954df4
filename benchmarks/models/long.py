"""An MLP of 4096 → 14336 and a Llama of that width, on long sequences."""

import functools
import importlib.util
from argparse import Namespace

from benchmarks.common.meters import side_by_side
from benchmarks.common.page import table
from benchmarks.common.timing import each, select
from benchmarks.models import steps
from benchmarks.models.cases import Case
from benchmarks.models.contenders import TILED, contenders
from benchmarks.models.steps import Scale

_LIGER = tuple(TILED) if importlib.util.find_spec("liger_kernel") else ()
_ALL = ("stock", "in a checkpoint", "patched", "with recompute", *_LIGER)
_LONGER = functools.partial(steps.long_mlp, tokens=655360)
_INFERENCE = functools.partial(steps.long_mlp, training=False)
CONTENDERS = {
    Case("MLP training, 65536 tokens", steps.long_mlp, 5): _ALL,
    Case("MLP training, 655360 tokens", _LONGER, 1): ("with recompute",),
    Case("MLP inference, 65536 tokens", _INFERENCE, 9): ("stock", "patched"),
    Case("Llama, 4 × 16384 tokens", steps.long_llama_training, 3): ("stock", "with recompute"),
}


def measure(case: Case, scale: Scale = Scale.FULL, device: str = "cuda") -> str:
    names = CONTENDERS[case]
    built = contenders(case, names, scale, device)
    return table(case.name, side_by_side(built, names[0], device, case.turns, case.calls))


def section(options: Namespace) -> list[str]:
    return [
        "A peak counts the results and the gradients, but not the inputs, dy or the weights. The "
        "error is the largest among those tensors, relative to the first row's.",
        *each(measure, select(CONTENDERS, options.only)).values(),
    ]
