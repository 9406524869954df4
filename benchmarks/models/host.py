"""Steps so small that the GPU waits for the host: patched over stock, at new token counts too."""

from argparse import Namespace

from benchmarks.common.timing import select
from benchmarks.models.cases import HOST_BOUND
from benchmarks.models.section import measure
from benchmarks.models.tables import tables

_MODELS = ("llama", "qwen3_moe", "bert")
_IMPORTS = (*(f"transformers.models.{name}.modeling_{name}" for name in _MODELS), "peft", "tvm_ffi")


def section(options: Namespace) -> list[str]:
    return tables(measure(select(HOST_BOUND, options.only), _IMPORTS, options.jobs))
