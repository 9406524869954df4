"""Builds the registry on request, and loads a build that fits this process."""

import functools
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from fused_act.formula import cache

_NAME = "fused_act_registry"
_SOURCES = Path(__file__).parents[1] / "csrc_registry"
_FLAGS = ["-O2", "-fvisibility=hidden"]


class Status(NamedTuple):
    module: ModuleType | None
    why_inactive: str | None = None


def _path() -> Path:
    """Another torch, Python or source has another path, so a stale build is never found."""
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*"))]
    versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("EXT_SUFFIX")
    return cache.directory() / f"registry-{cache.digest(versions, _FLAGS, sources)}.so"


@functools.cache
def load() -> Status:
    if os.environ.get("FUSED_ACT_NATIVE") == "0":
        return Status(None, "FUSED_ACT_NATIVE is 0")
    path, fix = _path(), "Run `python -m fused_act build`."
    try:
        if not path.exists():
            return Status(None, f"it is not built for these versions. {fix}")
        if cache.read(path) is None:  # which could crash the loader
            return Status(None, f"{path} is damaged. {fix}")
        spec = importlib.util.spec_from_file_location(_NAME, path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (OSError, ImportError) as error:
        return Status(None, f"{error}. {fix}")
    return Status(module)


def build() -> Path:
    """Compiles the registry, unless it is already loaded. Any number of processes may at once."""
    from torch.utils import cpp_extension

    path = _path()
    if load().module:
        return path
    # torch looks for ninja on the PATH, which lacks a virtual environment that is not activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    is_unusable = path.exists()  # It may be whole, but built against another system's libraries.
    with cache.scratch(path.parent) as scratch:
        source = str(_SOURCES / "registry.cpp")
        module = cpp_extension.load(_NAME, [source], _FLAGS, build_directory=str(scratch))
        if is_unusable:
            path.unlink(missing_ok=True)
        # torch has loaded it. NFS lets such a file be renamed, but not deleted.
        cache.publish(Path(module.__file__), path)
    return path
