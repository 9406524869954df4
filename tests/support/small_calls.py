"""Brings back the limits on small calls, which conftest.py lifts."""

from fused_act.backends import registry
from fused_act.matching import host_time
from tests.support.environment import HAS_GPU

SHIPPED = host_time.LIMITS
IN_PYTHON = registry.load().module is None


def use_limits(monkeypatch, limits):
    """Without a GPU, the CPU is judged as one."""
    monkeypatch.setattr(host_time, "LIMITS", limits)
    if not HAS_GPU:
        monkeypatch.setattr(host_time, "is_launched", lambda _: True)
