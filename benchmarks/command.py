"""What the benchmark commands share."""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm


def parser(program: str, description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(prog=program, description=description)
    result.add_argument("--output", type=Path, default=Path("docs"), help="default: docs")
    result.add_argument("--json", type=Path, help="also write the raw measurements here")
    result.add_argument("--jobs", type=int, help="compiling processes, 4 GiB of GPU memory each")
    return result


def machine(*peers: str) -> str:
    packages = ("torch", "triton", *peers)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    return ", ".join([torch.cuda.get_device_name(), *versions])


def run(
    arguments: argparse.Namespace,
    compilations: Sequence[Callable[[], object]],
    measure: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """Many processes fill the compilers' caches on disk, and then this one measures alone."""
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU. `python -m fused_act` runs anywhere.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    jobs = arguments.jobs or max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] >> 32))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for future in tqdm([pool.submit(job) for job in compilations], "compiling"):
            future.result()
    results = measure()
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return results


def write(arguments: argparse.Namespace, name: str, page: str) -> None:
    (arguments.output / name).write_text(page, encoding="utf-8")
    print(f"Wrote {arguments.output / name}")
