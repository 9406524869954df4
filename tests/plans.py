"""Isolates the cached plans of a test that patches how kernels are chosen or launched."""

import contextlib


@contextlib.contextmanager
def isolated(forget):
    """Calls `forget` on entry and on exit.

    Plans hold their kernels, so those made under a patch must not mix with any others.
    """
    forget()
    try:
        yield
    finally:
        forget()
