"""Stores traced built-ins and compiled code on disk, which saves a new process seconds of work."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fused_act.formula.listing import Listing

# The directory may hold others' files too, so ours are told apart at both ends of their name.
_PREFIX, _SUFFIX = "fused_act-", ".partial"
_ABANDONED_AFTER = 3600  # seconds; the longest build takes minutes
_CHECKSUM_BYTES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """Changes with any edit to this package and with the version of torch."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return digest(torch.__version__, [path.read_bytes() for path in sources])


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fused_act")
    return Path(os.environ.get("FUSED_ACT_CACHE_DIR") or default)


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A directory for unfinished files. Those that killed processes have left are removed too."""
    parent.mkdir(parents=True, exist_ok=True)
    for leftover in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def read(path: Path) -> bytes | None:
    """None if it is missing or damaged. An entry ends in a checksum, which a loader ignores."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content = stored[:-_CHECKSUM_BYTES]
        if hashlib.sha256(content).digest() == stored[-_CHECKSUM_BYTES:]:
            return content
    return None


def publish(finished: Path, path: Path) -> None:
    """Processes need no lock: each makes a file of its own, and renames it when it is whole."""
    with finished.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())
    # On NFS, to replace a library would crash another machine's process that has loaded it.
    if read(path) is None:
        finished.replace(path)


def load_or_make(key: object, make: Callable[[], bytes]) -> bytes:
    path = directory() / f"{digest(source_digest(), key)}.bin"
    if (content := read(path)) is None:
        content = make()
        with contextlib.suppress(OSError), scratch(path.parent) as unfinished:
            (unfinished / path.name).write_bytes(content)
            publish(unfinished / path.name, path)
    return content


def load_or_trace(key: object, trace: Callable[[], Listing]) -> Listing:
    return Listing(*json.loads(load_or_make(key, lambda: json.dumps(trace()).encode())))
