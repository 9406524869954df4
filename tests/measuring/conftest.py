import pytest

from fused_act.measuring import comparing
from fused_act.measuring.turns import Pace


@pytest.fixture(autouse=True)
def _few_turns(monkeypatch):
    monkeypatch.setattr(comparing, "Pace", lambda: Pace(turns=1, calls=1))
