"""Traced built-ins on disk: they spare a new process the seconds of imports that tracing needs."""

import contextlib
import functools
import gzip
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

import torch

from fused_act.formula.listing import Listing


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """Changes with any edit to this package and with the version of torch."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return digest(torch.__version__, [path.read_bytes() for path in sources])


def load_or_trace(key: object, trace: Callable[[], Listing]) -> Listing:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fused_act")
    directory = Path(os.environ.get("FUSED_ACT_CACHE_DIR") or default)
    path = directory / f"{digest(source_digest(), key)}.json.gz"
    # gzip is here for its checksum: a damaged file is traced again, never believed.
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
        return Listing(*json.loads(gzip.decompress(path.read_bytes())))
    listing = trace()
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        partial = directory / f"{uuid.uuid4()}.partial"
        partial.write_bytes(gzip.compress(json.dumps(listing).encode()))
        partial.replace(path)
    return listing
