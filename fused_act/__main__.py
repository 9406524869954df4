"""Without a command, checks and times every kind of kernel that this device has."""

import argparse
import signal
import subprocess
import sys

import torch

import fused_act as fa
from fused_act.backends import registry
from fused_act.measuring import hub_model, self_check


def _check(flags: argparse.Namespace) -> int:
    return 0 if self_check.check_everything(fa.__version__) else 1


def _build(flags: argparse.Namespace) -> int:
    print(f"Building the native registry for torch {torch.__version__}, once, in about a minute.")
    # By default this signal ends Python at once, which would leave the unfinished files.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        print(f"It is at {registry.build()}")
    except (OSError, RuntimeError, ImportError, subprocess.SubprocessError) as error:
        sys.exit(
            f"{error}\n\nThe build failed. It needs a C++ compiler (CXX), Python's headers, and a "
            "cache that it can write to (FUSED_ACT_CACHE_DIR). fused_act also works without it."
        )
    return 0


def _compare(flags: argparse.Namespace) -> int:
    options = {name: True for name in ("recompute", "fp8") if getattr(flags, name)}
    torch.manual_seed(0)
    try:
        try:
            model, step, description = hub_model.load(flags)
        except (OSError, ValueError, ImportError) as error:
            sys.exit(f"Cannot compare {flags.model}: {error}")
        print(description, end="\n\n", flush=True)
        print(fa.compare(model, step, **options))
    except torch.OutOfMemoryError as error:
        sys.exit(f"{error}\n\nIt does not fit. Pass a smaller --layers, --batch or --length.")
    return 0


def positive_integer(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fused_act", description=__doc__)
    parser.set_defaults(run=_check)
    commands = parser.add_subparsers(title="commands")
    commands.add_parser("build", help="compile the optional C++ registry").set_defaults(run=_build)
    compare = commands.add_parser("compare", help="measure fa.patch on a model of transformers")
    compare.set_defaults(run=_compare)
    compare.add_argument("model", metavar="MODEL", help="its name on the Hub, or its folder")
    for flag, metavar, text in (
        ("--batch", "N", "default: 4, and 1 on a CPU"),
        ("--length", "N", "tokens in a sequence (default: up to 2048, and 128 on a CPU)"),
        ("--layers", "N", "keep only the first N layers"),
        ("--lora", "RANK", "freeze the model, and add PEFT's adapters to all linear layers"),
    ):
        compare.add_argument(flag, type=positive_integer, metavar=metavar, help=text)
    dtypes = "bfloat16", "float16", "float32"
    compare.add_argument("--dtype", choices=dtypes, help="default: bfloat16, and float32 on a CPU")
    for flag, text in (
        ("--random-weights", "build the model from its config, and download no weights"),
        ("--inference", "time a forward without gradients, instead of a training step"),
        ("--checkpointing", "turn on gradient checkpointing, on both sides"),
        ("--recompute", "pass recompute=True to fa.patch"),
        ("--fp8", "pass fp8=True to fa.patch"),
    ):
        compare.add_argument(flag, action="store_true", help=text)
    return parser


def main(arguments: list[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    status: int = flags.run(flags)
    return status


if __name__ == "__main__":
    sys.exit(main())
