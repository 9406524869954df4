"""Measures fused_act on this machine. Each part rewrites its own section of measurements.md.

`python -m benchmarks.headlines` then brings the README up to date.
"""

import argparse
import importlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path

from benchmarks.common.page import DOCS, PARTS, write_section


def parse(arguments: list[str]) -> argparse.Namespace:
    listing = [f"  {name:<14}{part.summary}" for name, part in PARTS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["parts:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help="default: all of them")
    add("--output", type=Path, default=DOCS, metavar="DIR", help="update a copy of the page in DIR")
    add("--jobs", type=int, default=0, help="compiling processes, 4 to 6 GiB of GPU memory each")
    add("--turns", type=int, default=15, help="timings of an MLP or of experts (default: 15)")
    add("--only", action="append", default=[], help="rows with this text")
    options = parser.parse_args(arguments)
    options.parts = options.parts or list(PARTS)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)} (choose from {', '.join(PARTS)})")
    if options.turns < 1 or options.jobs < 0:
        parser.error("--turns and --jobs must be positive")
    if options.only and options.output.resolve() == DOCS:
        parser.error("--only would drop rows from the docs, so it needs --output")
    return options


def _machine(on_gpu: bool) -> str:
    """It imports fused_act, so it must not come before the registry's build."""
    import torch

    import fused_act
    from benchmarks.cpu import host as cpu_host

    processor = torch.cuda.get_device_name() if on_gpu else cpu_host.description()
    return f"{processor}, fused_act {fused_act.__version__}"


def run(name: str, options: argparse.Namespace) -> None:
    """Measures one part in this process, which must be a new one."""
    import torch

    on_gpu = PARTS[name].on_gpu
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"The part {name} needs a GPU. `python -m benchmarks cpu` runs without one.")
    # A missing package or a bad folder fails here, before anything is measured.
    packages = ("torch", *["triton"] * on_gpu, *PARTS[name].packages)
    versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    options.output.mkdir(parents=True, exist_ok=True)
    if PARTS[name].needs_registry:
        subprocess.run([sys.executable, "-m", "fused_act", "build"], check=True)
    blocks = importlib.import_module(f"benchmarks.{PARTS[name].module}").section(options)
    print(*blocks, sep="\n\n")
    machine = ", ".join([_machine(on_gpu), *versions])
    print(f"Wrote {write_section(options.output, name, machine, blocks)}")


def main() -> None:
    options = parse(sys.argv[1:])
    if len(options.parts) == 1:
        run(options.parts[0], options)
        return
    # Each part gets a new process, so that none inherits another's imports, caches or memory.
    flags = [f"--{name}={getattr(options, name)}" for name in ("output", "jobs", "turns")]
    command = [sys.executable, "-m", "benchmarks", *flags, *(f"--only={t}" for t in options.only)]
    if failed := [name for name in options.parts if subprocess.run([*command, name]).returncode]:
        sys.exit(f"These parts failed, and their sections are unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()
