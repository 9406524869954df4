"""All that depends on CPython's bytecode, frames and code objects."""

import functools
import os
from collections.abc import Callable


def environment_test(name: str) -> Callable[[], object]:
    """Tests whether a variable is set. ``os.environ.get`` raises and catches twice if it is not."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]
